// How a CPU walks a tile. Compiled once per instruction set, with ZFX_WIDTH floats in a vector.
#pragma once

#include "arithmetic.h"
#include "blocks.h"

namespace zfx {
namespace {

struct VectorLanes {
    static constexpr int width = ZFX_WIDTH;
    typedef float Value __attribute__((vector_size(4 * width)));
    typedef unsigned Bits __attribute__((vector_size(4 * width)));
    typedef unsigned short Halves __attribute__((vector_size(2 * width)));
    typedef unsigned char Bytes __attribute__((vector_size(width)));

#if ZFX_WIDTH == 16
    static ZFX_INLINE Bits extend(Halves halves) { return Bits(_mm512_cvtepu16_epi32(__m256i(halves))); }
    static ZFX_INLINE Halves truncate(Bits bits) { return Halves(_mm512_cvtepi32_epi16(__m512i(bits))); }
    static ZFX_INLINE Value decode(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }
    static ZFX_INLINE Halves encode(Value value) { return Halves(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
    static ZFX_INLINE Value root(Value value) { return _mm512_sqrt_ps(value); }
    static ZFX_INLINE Bits extend(Bytes bytes) { return Bits(_mm512_cvtepu8_epi32(__m128i(bytes))); }
    static ZFX_INLINE Bytes low_bytes(Bits bits) { return Bytes(_mm512_cvtepi32_epi8(__m512i(bits))); }
#elif ZFX_WIDTH == 8
    static ZFX_INLINE Bits extend(Halves halves) { return Bits(_mm256_cvtepu16_epi32(__m128i(halves))); }
    static ZFX_INLINE Halves truncate(Bits bits) {
        const __m256i both = __m256i(bits);
        return Halves(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
    }
    static ZFX_INLINE Value decode(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
    static ZFX_INLINE Halves encode(Value value) { return Halves(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
    static ZFX_INLINE Value root(Value value) { return _mm256_sqrt_ps(value); }
    static ZFX_INLINE Bits extend(Bytes bytes) {
        return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<long long>(bytes))));
    }
    static ZFX_INLINE Bytes low_bytes(Bits bits) {
        const __m128i halves = __m128i(truncate(bits));
        return bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
    }
#else
    static ZFX_INLINE Bits extend(Halves halves) { return __builtin_convertvector(halves, Bits); }
    static ZFX_INLINE Halves truncate(Bits bits) { return __builtin_convertvector(bits, Halves); }
    static ZFX_INLINE Value decode(Halves halves) { return from_fp16<Value>(extend(halves)); }
    static ZFX_INLINE Halves encode(Value value) { return truncate(to_fp16<Bits>(value)); }
    static ZFX_INLINE Value root(Value value) {
        return Value{sqrtf(value[0]), sqrtf(value[1]), sqrtf(value[2]), sqrtf(value[3])};
    }
    static ZFX_INLINE Bits extend(Bytes bytes) { return __builtin_convertvector(bytes, Bits); }
    static ZFX_INLINE Bytes low_bytes(Bits bits) { return __builtin_convertvector(bits, Bytes); }
#endif

    static ZFX_INLINE Value larger(Value a, Value b) { return a > b ? a : (a == a ? b : a); }

    static ZFX_INLINE unsigned largest(Bits bits, unsigned other) {
        for (int lane = 0; lane < width; ++lane) other = bits[lane] > other ? bits[lane] : other;
        return other;
    }

    template <class Vector>
    static ZFX_INLINE Vector read(const void* from) {
        Vector vector;
        memcpy(&vector, from, sizeof vector);
        return vector;
    }

    template <class Vector>
    static ZFX_INLINE Vector write(void* to, Vector vector) {
        memcpy(to, &vector, sizeof vector);
        return vector;
    }

    static ZFX_INLINE Value load(const float* from) { return read<Value>(from); }
    static ZFX_INLINE Value load(const BFloat16* from) { return from_bf16<Value>(extend(read<Halves>(from))); }
    static ZFX_INLINE Value load(const Float16* from) { return decode(read<Halves>(from)); }

    static ZFX_INLINE Value store(float* to, Value value) { return write(to, value); }
    static ZFX_INLINE Value store(Float16* to, Value value) { return decode(write(to, encode(value))); }
    static ZFX_INLINE Value store(BFloat16* to, Value value) {
        const Bits bits = to_bf16<Bits>(value);
        write(to, truncate(bits));
        return from_bf16<Value>(bits);
    }

    static ZFX_INLINE void copy(float* to, const float* from) { write(to, read<Value>(from)); }
    static ZFX_INLINE void copy(void* to, const void* from) { write(to, read<Halves>(from)); }
};

// The update walks five or more arrays at once, and the hardware prefetcher alone falls behind on that many.
template <class Operation> constexpr bool prefetches = false;
template <class Rule, class Grad> constexpr bool prefetches<Update<Rule, Grad>> = true;

struct Prefetch {
    static constexpr Index AHEAD = 512;
    Index i;
    template <class T>
    ZFX_INLINE void operator()(const T* array) const {  // a prefetch past the end is ignored
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<size_t>(array + i) + AHEAD * sizeof(T)));
    }
};

// Squares are summed in this many interleaved sums whatever the vector's width, so every CPU gets the same norm.
constexpr int SUMS = 16;

// Gives the sum of the results' squares, if the operation measures.
template <class Operation>
ZFX_INLINE double walk(const Operation& operation, Index length) {
    constexpr int width = VectorLanes::width;
    VectorLanes::Value sums[SUMS / width] = {};
    double total = 0;
    Index i = 0;
    for (; i + SUMS <= length; i += SUMS) {
        const Prefetch prefetch{i};
        if constexpr (prefetches<Operation>) operation.streams(prefetch);
#pragma GCC unroll 4
        for (int v = 0; v < SUMS / width; ++v) {
            const auto value = operation.template apply<VectorLanes>(i + v * width);
            sums[v] += value * value;
        }
    }
    for (; i < length; ++i) {
        const float value = operation.template apply<OneLane>(i);
        total += value * value;
    }
    if (!Operation::measures) return 0;
    float lanes[SUMS];
    for (int v = 0; v < SUMS / width; ++v) VectorLanes::store(lanes + v * width, sums[v]);
    for (const float lane : lanes) total += lane;
    return total;
}

template <class Operation>
ZFX_INLINE double run_tile(const Operation& operation, Index length) {
    return walk(operation, length);
}

// With its options as constants, the usual AdamW step gets a loop without branches, whose operands fit in registers.
template <class Grad>
ZFX_INLINE double run_tile(Update<Adam, Grad> update, Index length) {
    const bool is_usual = !update.skip && update.rule.from_mean && update.rule.coupled_decay == 0 && update.moments[0] &&
                          update.moments[1] && !update.moments[2] && update.weight_bf16;
    if (!is_usual) return walk(update, length);
    update.rule.coupled_decay = 0;
    update.weight_fp16 = nullptr;
    update.weight_fp32 = nullptr;
    return walk(update, length);
}

template <class Grad>
ZFX_INLINE void walk_blocks(const Adam8<Grad>& adam, int length) {
    using Lanes = VectorLanes;
    using Bits = Lanes::Bits;
    const auto& update = adam.update;
    Bits lane_dither;
    for (int lane = 0; lane < Lanes::width; ++lane) lane_dither[lane] = lane * DITHER_PER_ELEMENT;
    for (int block = 0, start = 0; start < length; ++block) {
        const int border = (block + 1) * MOMENT_BLOCK - adam.skipped, stop = border < length ? border : length;
        const int tail = stop - (stop - start) % Lanes::width;
        BothMoments<unsigned> floor{unsigned(adam.floors.mean[block]), unsigned(adam.floors.variance[block])}, top{};
        BothMoments<Bits> levels[MOMENT_BLOCK / Lanes::width], tops{};
        BothMoments<unsigned> tail_levels[Lanes::width];
        for (int i = start, v = 0; i < tail; i += Lanes::width, ++v) {
            const Prefetch prefetch{i};
            update.streams(prefetch);
            prefetch(adam.codes.mean);
            prefetch(adam.codes.variance);
            levels[v] = {Lanes::extend(Lanes::read<Lanes::Bytes>(adam.codes.mean + i)),
                         Lanes::extend(Lanes::read<Lanes::Bytes>(adam.codes.variance + i))};
            const auto value = adam.template advance<Lanes>(
                Lanes::load(update.master + i), Lanes::load(update.grad + i), levels[v], floor,
                lane_dither + adam.dither_at(i), tops);
            update.template store_weight<Lanes>(i, Lanes::store(update.master + i, value));
        }
        for (int i = tail; i < stop; ++i) {
            tail_levels[i - tail] = {adam.codes.mean[i], adam.codes.variance[i]};
            update.master[i] = adam.template advance<OneLane>(update.master[i], widen(update.grad[i]),
                                                              tail_levels[i - tail], floor, adam.dither_at(i), top);
            update.template store_weight<OneLane>(i, update.master[i]);
        }
        floor = {MeanCodes::floor_below(Lanes::largest(tops.mean, top.mean)),
                 VarianceCodes::floor_below(Lanes::largest(tops.variance, top.variance))};
        adam.floors.mean[block] = short(floor.mean);
        adam.floors.variance[block] = short(floor.variance);
        for (int i = start, v = 0; i < tail; i += Lanes::width, ++v) {
            Lanes::write(adam.codes.mean + i, Lanes::low_bytes(MeanCodes::encode(levels[v].mean, floor.mean)));
            Lanes::write(adam.codes.variance + i,
                         Lanes::low_bytes(VarianceCodes::encode(levels[v].variance, floor.variance)));
        }
        for (int i = tail; i < stop; ++i) {
            adam.codes.mean[i] = MeanCodes::encode(tail_levels[i - tail].mean, floor.mean);
            adam.codes.variance[i] = VarianceCodes::encode(tail_levels[i - tail].variance, floor.variance);
        }
        start = stop;
    }
}

template <class Grad>
ZFX_INLINE double run_tile(Adam8<Grad> adam, Index length) {
    if (adam.update.skip) return walk(adam.update, length);
    walk_blocks(adam, int(length));
    return 0;
}

template <class Operation>
void run_tiles(const void* packed, Index first, Index last, double* tile_sums) {
    typename Operation::Arguments arguments;
    memcpy(&arguments, packed, sizeof arguments);
    for (Index t = first; t < last; ++t) {
        const Index* tile = arguments.work.tiles + t * Operation::columns;
        const double total = run_tile(Operation(arguments, tile), tile[0]);
        if (Operation::measures && tile_sums) tile_sums[t] = total;
    }
}

#include "cpu_blocks.h"

CpuKernel find(const char* wanted) {
#define ZFX_MATCH(name, ...) \
    if (!strcmp(wanted, #name)) return run_tiles<__VA_ARGS__>;
    ZFX_EACH_KERNEL(ZFX_MATCH)
    ZFX_EACH_DEQUANTIZER(ZFX_MATCH)
#define ZFX_MATCH_QUANTIZER(name, ...) \
    if (!strcmp(wanted, #name)) return quantize_tiles<__VA_ARGS__>;
    ZFX_EACH_QUANTIZER(ZFX_MATCH_QUANTIZER)
    return nullptr;
}

}  // namespace
}  // namespace zfx
