// What each kernel computes, shared by the CPU and CUDA, which differ only in how they walk a tile.
//
// An operation is built from the arguments and one tile. `apply<Lanes>(i)` handles the elements from i on, and
// returns the values that count towards the norm if the operation `measures`. `streams(visitor)` shows the visitor
// every array that `apply` touches. Builds forbid fused multiply-adds, so that all targets round alike.
#pragma once

#include "codes.h"

namespace zfx {
namespace {

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

template <class Source, class Target>
struct Combine {
    using Arguments = CombineArguments;
    static constexpr int columns = 3;
    static constexpr bool measures = true;

    const Source* source;
    const Source* parts;
    Target* target;
    Index part_count, part_stride;
    float factor;
    bool add, plain;

    ZFX_INLINE Combine(const Arguments& a, const Index* tile)
        : source(static_cast<const Source*>(a.source) + tile[1]),
          parts(a.part_count ? static_cast<const Source*>(a.parts) + tile[2] : nullptr),
          target(static_cast<Target*>(a.target) + tile[2]),
          part_count(a.part_count),
          part_stride(a.part_stride),
          factor(float(a.scale) * (a.scale_by ? *a.scale_by : 1.0f)),
          add(a.add),
          plain(factor == 1.0f && !add && !part_count) {}

    template <class Visitor>
    ZFX_INLINE void streams(Visitor& visit) const {
        visit(source);
        visit(target);
        for (Index k = 0; k < part_count; ++k) visit(parts + k * part_stride);
    }

    template <class Lanes>
    ZFX_INLINE typename Lanes::Value apply(Index i) const {
        auto value = Lanes::load(source + i);
        if constexpr (same_type<Source, Target>) {
            if (plain) {
                Lanes::copy(target + i, source + i);  // keeps even a NaN's payload
                return value;
            }
        }
        for (Index k = 0; k < part_count; ++k) value = value + Lanes::load(parts + k * part_stride + i);
        value = value * factor;
        if (add) value = value + Lanes::load(target + i);
        return Lanes::store(target + i, value);
    }
};

template <class Source>
struct Norm {
    using Arguments = NormArguments;
    static constexpr int columns = 2;
    static constexpr bool measures = true;

    const Source* source;

    ZFX_INLINE Norm(const Arguments& a, const Index* tile) : source(static_cast<const Source*>(a.source) + tile[1]) {}

    template <class Visitor>
    ZFX_INLINE void streams(Visitor& visit) const { visit(source); }

    template <class Lanes>
    ZFX_INLINE typename Lanes::Value apply(Index i) const { return Lanes::load(source + i); }
};

// By squaring, since pow() rounds differently from one library to the next.
ZFX_INLINE double power(double base, Index exponent) {
    double result = 1;
    for (; exponent > 0; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

struct Adam {
    using Arguments = AdamArguments;

    float blend, beta2, beta2_complement, eps, step_size, variance_correction, shrink, coupled_decay;
    bool from_mean;

    ZFX_INLINE Adam(const Arguments& a, float step, float lr)
        : blend(float(a.beta1 > 0.5 ? 1 - a.beta1 : -a.beta1)),
          beta2(float(a.beta2)),
          beta2_complement(float(1 - a.beta2)),
          eps(float(a.eps)),
          step_size(lr / float(1 - power(a.beta1, Index(step)))),
          variance_correction(1.0f / sqrtf(float(1 - power(a.beta2, Index(step))))),
          shrink(a.decoupled ? float(1 - lr * a.weight_decay) : 1.0f),
          coupled_decay(a.decoupled ? 0.0f : float(a.weight_decay)),
          from_mean(a.beta1 > 0.5) {}  // interpolating from the nearer end loses less

    template <class Value>
    ZFX_INLINE void take_in(Value value, Value gradient, Value& mean, Value& variance) const {
        if (coupled_decay != 0) gradient = gradient + value * coupled_decay;
        mean = (from_mean ? mean : gradient) + (gradient - mean) * blend;
        variance = variance * beta2 + gradient * beta2_complement * gradient;
    }

    template <class Lanes, class Value>
    ZFX_INLINE Value descend(Value value, Value mean, Value variance) const {
        return value * shrink - mean * step_size / (Lanes::root(variance) * variance_correction + eps);
    }

    template <class Lanes, class Value>
    ZFX_INLINE Value advance(Value value, Value gradient, float* const (&moments)[3], Index i) const {
        Value mean = Lanes::load(moments[0] + i), variance = Lanes::load(moments[1] + i);
        take_in(value, gradient, mean, variance);
        Lanes::store(moments[0] + i, mean);
        Lanes::store(moments[1] + i, variance);
        if (moments[2]) variance = Lanes::store(moments[2] + i, Lanes::larger(Lanes::load(moments[2] + i), variance));
        return descend<Lanes>(value, mean, variance);
    }
};

struct Sgd {
    using Arguments = SgdArguments;

    float lr, momentum, undamped, decay;
    bool first_step, nesterov;

    ZFX_INLINE Sgd(const Arguments& a, float step, float lr)
        : lr(lr),
          momentum(float(a.momentum)),
          undamped(float(1 - a.dampening)),
          decay(float(a.weight_decay)),
          first_step(step == 1),
          nesterov(a.nesterov) {}

    template <class Lanes, class Value>
    ZFX_INLINE Value advance(Value value, Value gradient, float* const (&moments)[3], Index i) const {
        if (decay != 0) gradient = gradient + value * decay;
        if (moments[0]) {
            const Value buffer = first_step ? gradient : Lanes::load(moments[0] + i) * momentum + gradient * undamped;
            Lanes::store(moments[0] + i, buffer);
            gradient = nesterov ? gradient + buffer * momentum : buffer;
        }
        return value - gradient * lr;
    }
};

template <class Rule, class Grad>
struct Update {
    using Arguments = typename Rule::Arguments;
    static constexpr int columns = 7;  // length, master, gradient, weight, step, moments, place in the parameter
    static constexpr bool measures = false;

    Rule rule;
    float* master;
    const Grad* grad;
    float* moments[3];
    float* weight_fp32;  // at most one of the three is set
    BFloat16* weight_bf16;
    Float16* weight_fp16;
    float factor;
    bool skip;

    template <class T>
    static ZFX_INLINE T* shifted(void* base, Index offset) { return base ? static_cast<T*>(base) + offset : nullptr; }

    ZFX_INLINE Update(const Arguments& a, const Index* tile)
        : rule(a, a.steps[tile[4]], *a.lr),
          master(a.master + tile[1]),
          grad(static_cast<const Grad*>(a.grad) + tile[2]),
          moments{shifted<float>(a.moments[0], tile[5]), shifted<float>(a.moments[1], tile[5]),
                  shifted<float>(a.moments[2], tile[5])},
          weight_fp32(shifted<float>(a.weight_format == FP32 ? a.weight : nullptr, tile[3])),
          weight_bf16(shifted<BFloat16>(a.weight_format == BF16 ? a.weight : nullptr, tile[3])),
          weight_fp16(shifted<Float16>(a.weight_format == FP16 ? a.weight : nullptr, tile[3])),
          factor(a.control[0] * (a.maximize ? -a.control[1] : a.control[1])),
          skip(a.control[2] != 0) {}

    template <class Visitor>
    ZFX_INLINE void streams(Visitor& visit) const {
        visit(master);
        visit(grad);
        if (moments[0]) visit(moments[0]);
        if (moments[1]) visit(moments[1]);
        if (moments[2]) visit(moments[2]);
        if (weight_fp32) visit(weight_fp32);
        if (weight_bf16) visit(weight_bf16);
        if (weight_fp16) visit(weight_fp16);
    }

    template <class Lanes>
    ZFX_INLINE typename Lanes::Value apply(Index i) const {
        auto value = Lanes::load(master + i);
        if (!skip) {
            value = rule.template advance<Lanes>(value, Lanes::load(grad + i) * factor, moments, i);
            Lanes::store(master + i, value);
        }
        store_weight<Lanes>(i, value);
        return value;
    }

    template <class Lanes>
    ZFX_INLINE void store_weight(Index i, typename Lanes::Value value) const {
        if (weight_bf16) Lanes::store(weight_bf16 + i, value);
        else if (weight_fp16) Lanes::store(weight_fp16 + i, value);
        else if (weight_fp32) Lanes::store(weight_fp32 + i, value);
    }
};

// Adam on codes. A block's new floor needs all of its levels, so each target walks a tile block by block: it
// advances the elements, finds the top level, and encodes. The weights move by the moments before they are rounded.
template <class Grad>
struct Adam8 {
    using Arguments = Adam8Arguments;
    static constexpr int columns = Update<Adam, Grad>::columns;
    static constexpr bool measures = false;

    Update<Adam, Grad> update;  // of everything but the moments
    BothMoments<unsigned char*> codes;
    BothMoments<short*> floors;  // from the tile's first block on
    int skipped;                 // elements of that block before the tile
    unsigned first_dither;

    static ZFX_INLINE AdamArguments without_moments(AdamArguments a) {
        a.moments[0] = a.moments[1] = a.moments[2] = nullptr;
        return a;
    }

    ZFX_INLINE Adam8(const Arguments& a, const Index* tile)
        : update(without_moments(a), tile),
          codes{reinterpret_cast<unsigned char*>(a.moments[0]) + tile[5],
                reinterpret_cast<unsigned char*>(a.moments[1]) + tile[5]},
          floors{a.floors[0] + tile[4] + tile[5] / MOMENT_BLOCK, a.floors[1] + tile[4] + tile[5] / MOMENT_BLOCK},
          skipped(int(tile[5] % MOMENT_BLOCK)),
          first_dither(unsigned(tile[6]) * DITHER_PER_ELEMENT + unsigned(a.steps[tile[4]]) * DITHER_PER_STEP) {}

    ZFX_INLINE unsigned dither_at(int i) const { return first_dither + unsigned(i) * DITHER_PER_ELEMENT; }

    // Gives the new value, and turns the codes in `state` into rounded levels.
    template <class Lanes, class Value, class Bits>
    ZFX_INLINE Value advance(Value value, Value gradient, BothMoments<Bits>& state, BothMoments<unsigned> floor,
                             Bits dither, BothMoments<Bits>& top) const {
        Value mean = MeanCodes::decode<Value>(state.mean, floor.mean);
        Value variance = VarianceCodes::decode<Value>(state.variance, floor.variance);
        update.rule.take_in(value, gradient * update.factor, mean, variance);
        state = {MeanCodes::round(mean, dither, top.mean), VarianceCodes::round(variance, dither, top.variance)};
        return update.rule.template descend<Lanes>(value, mean, variance);
    }
};

}  // namespace
}  // namespace zfx

// Calls KERNEL(name, operation) for every kernel.
#define ZFX_EACH_KERNEL(KERNEL)                  \
    ZFX_KERNELS_READING(KERNEL, fp32, float)     \
    ZFX_KERNELS_READING(KERNEL, bf16, BFloat16)  \
    ZFX_KERNELS_READING(KERNEL, fp16, Float16)

#define ZFX_KERNELS_READING(KERNEL, format, T)           \
    KERNEL(combine_##format##_fp32, Combine<T, float>)    \
    KERNEL(combine_##format##_bf16, Combine<T, BFloat16>) \
    KERNEL(combine_##format##_fp16, Combine<T, Float16>)  \
    KERNEL(norm_##format, Norm<T>)                        \
    KERNEL(adam_##format, Update<Adam, T>)                \
    KERNEL(adam8_##format, Adam8<T>)                      \
    KERNEL(sgd_##format, Update<Sgd, T>)
