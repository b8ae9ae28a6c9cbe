// What the kernels of quantised traffic compute. 64 values travel as int8 codes and one fp32 scale.
//
// The scale follows from the finite values, and three codes stand for the others. So an inf or a NaN arrives as
// itself, and spoils no neighbour.
#pragma once

#include "formats.h"

namespace zfx {

constexpr int BLOCK = 64;  // as in zfx/ir/blocks.py

struct Block {
    float scale;
    signed char codes[BLOCK];
};

// In both, a tile is a length, an offset in the tensor, and an offset among the blocks' codes.
struct QuantizeArguments {
    Work work;
    const void* source;
    Index part_count, part_stride;  // of a source that is itself in blocks
    Block* blocks;
};

struct DequantizeArguments {
    Work work;
    const Block* parts;
    Index part_count, part_stride;
    void* target;
    const float* scale_by;
    double scale;
    Index add;
};

namespace {

constexpr float INFINITE_CODE = 127, NAN_CODE = -128;
constexpr float PER_CODE = 0x1.04104p-7f;  // 1 / 126, rounded down, so that the largest float comes back finite
constexpr float SMALLEST_SCALE = 0x1p-126f;
constexpr float ROUNDER = 0x1.8p23f;  // floats near it are whole numbers

ZFX_INLINE float infinity() { return bit_cast<float>(FP32_INFINITY); }

ZFX_INLINE float scale_for(float largest) {
    return largest * PER_CODE > SMALLEST_SCALE ? largest * PER_CODE : SMALLEST_SCALE;
}

// These three take scalars or vectors.
template <class Value>
ZFX_INLINE Value larger_finite(Value largest, Value value) {
    const Value magnitude = value > -value ? value : -value;
    const Value finite = magnitude < infinity() ? magnitude : Value{};
    return finite > largest ? finite : largest;
}

template <class Value>
ZFX_INLINE Value to_code(Value value, float inverse_scale) {
    Value code = (value * inverse_scale + ROUNDER) - ROUNDER;
    code = code > INFINITE_CODE ? Value{} + INFINITE_CODE : code;
    code = code < -INFINITE_CODE ? Value{} - INFINITE_CODE : code;
    return code == code ? code : Value{} + NAN_CODE;
}

template <class Value>
ZFX_INLINE Value from_code(Value code, float scale) {
    const Value special = (code == NAN_CODE ? Value{} : code) * infinity();
    return code * code < INFINITE_CODE * INFINITE_CODE ? code * scale : special;
}

// `Codes<Lanes>::decode(block, at)` gives the values from a code on. Each device adds that of its wide Lanes.
template <class Lanes>
struct Codes;

template <>
struct Codes<OneLane> {
    static ZFX_INLINE float decode(const Block& block, int at) { return from_code(float(block.codes[at]), block.scale); }
};

template <class T>
struct Values {
    const T* first;

    ZFX_INLINE Values(const QuantizeArguments& a, Index offset) : first(static_cast<const T*>(a.source) + offset) {}

    template <class Lanes>
    ZFX_INLINE typename Lanes::Value read(Index i) const { return Lanes::load(first + i); }

    ZFX_INLINE bool is_aligned(int bytes) const { return reinterpret_cast<unsigned long long>(first) % bytes == 0; }
};

// The sum of several ranks' blocks, in fp32 and in their order.
struct Sums {
    const Block* first;
    Index count, stride;

    ZFX_INLINE Sums(const QuantizeArguments& a, Index offset)
        : first(static_cast<const Block*>(a.source) + offset / BLOCK), count(a.part_count), stride(a.part_stride) {}
    ZFX_INLINE Sums(const DequantizeArguments& a, Index offset)
        : first(a.parts + offset / BLOCK), count(a.part_count), stride(a.part_stride) {}

    template <class Lanes>
    ZFX_INLINE typename Lanes::Value read(unsigned i) const {
        const Block* block = first + i / BLOCK;
        auto sum = Codes<Lanes>::decode(*block, i % BLOCK);
        for (Index k = 1; k < count; ++k) sum = sum + Codes<Lanes>::decode(block[k * stride], i % BLOCK);
        return sum;
    }

    ZFX_INLINE bool is_aligned(int) const { return true; }
};

// An operation as in arithmetic.h.
template <class Target>
struct Dequantize {
    using Arguments = DequantizeArguments;
    static constexpr int columns = 3;
    static constexpr bool measures = true;

    Sums sums;
    Target* target;
    float factor;
    bool add;

    ZFX_INLINE Dequantize(const Arguments& a, const Index* tile)
        : sums(a, tile[2]),
          target(static_cast<Target*>(a.target) + tile[1]),
          factor(float(a.scale) * (a.scale_by ? *a.scale_by : 1.0f)),
          add(a.add) {}

    template <class Visitor>
    ZFX_INLINE void streams(Visitor& visit) const {
        visit(target);
        visit(static_cast<const BFloat16*>(nullptr));  // codes are aligned at the tile's start, as this array is
    }

    template <class Lanes>
    ZFX_INLINE typename Lanes::Value apply(Index i) const {
        auto value = sums.template read<Lanes>(i) * factor;
        if (add) value = value + Lanes::load(target + i);
        return Lanes::store(target + i, value);
    }
};

}  // namespace
}  // namespace zfx

// Calls KERNEL(name, source) for every kernel that makes blocks. A tile's last block is filled up with zeros.
#define ZFX_EACH_QUANTIZER(KERNEL)          \
    KERNEL(quantize_fp32, Values<float>)    \
    KERNEL(quantize_bf16, Values<BFloat16>) \
    KERNEL(quantize_fp16, Values<Float16>)  \
    KERNEL(requantize, Sums)

#define ZFX_EACH_DEQUANTIZER(KERNEL)              \
    KERNEL(dequantize_fp32, Dequantize<float>)    \
    KERNEL(dequantize_bf16, Dequantize<BFloat16>) \
    KERNEL(dequantize_fp16, Dequantize<Float16>)
