// Adam's moments in 8 bits. runtime/kernels/codes.py has the same format in torch's ops.
//
// A *level* is a float's exponent and first three mantissa bits. A code is a level less its block's *floor*, which
// lies as far below the block's largest finite level as the codes reach. Code 0 is zero, and the last is not finite.
#pragma once

#include "formats.h"

namespace zfx {
namespace {

constexpr int MOMENT_BLOCK = 256;
constexpr int DROPPED_BITS = 20;
constexpr unsigned INFINITE_LEVEL = FP32_INFINITY >> DROPPED_BITS;
constexpr unsigned SIGN = 1u << 31;

// Rounding to the nearest level would stop a slow decay for good. So the threshold varies, along a sequence that fills
// the interval evenly. It follows from the place in the parameter and the step, and so not from the sharding.
constexpr unsigned DITHER_PER_ELEMENT = 0xc13fa9a9u, DITHER_PER_STEP = 0x9e3779b9u;

// The mean has a sign and 16 octaves. The variance has 32, which are 16 of its root.
template <bool is_signed>
struct MomentCodes {
    static constexpr unsigned LAST = is_signed ? 127 : 255;

    template <class Value, class Bits>
    static ZFX_INLINE Value decode(Bits code, unsigned floor) {
        const Bits above = code & LAST, special = Bits{} + (is_signed ? 0x7fc00000u : FP32_INFINITY);
        const Bits magnitude = above == LAST ? special : above == 0 ? above : (above + floor) << DROPPED_BITS;
        return bit_cast<Value>(is_signed ? magnitude | (code << 24 & SIGN) : magnitude);
    }

    // Gives the level with the sign above it, and raises `top` to it if it is finite.
    template <class Value, class Bits>
    static ZFX_INLINE Bits round(Value value, Bits dither, Bits& top) {
        const Bits bits = bit_cast<Bits>(value);
        const Bits level = ((bits & ~SIGN) + (dither >> (32 - DROPPED_BITS))) >> DROPPED_BITS;
        const Bits finite = level < INFINITE_LEVEL ? level : Bits{};
        top = finite > top ? finite : top;
        return is_signed ? level | (bits & SIGN) : level;
    }

    static ZFX_INLINE unsigned floor_below(unsigned top) { return top < LAST ? 0 : top - (LAST - 1); }

    // Out of reach, a mean becomes zero and a variance grows. Both can only shorten a step.
    template <class Bits>
    static ZFX_INLINE Bits encode(Bits rounded, unsigned floor) {
        const Bits level = is_signed ? rounded & ~SIGN : rounded, lowest = Bits{} + (is_signed ? floor : floor + 1);
        const Bits above = (level > lowest ? level : lowest) - floor;
        const Bits code = level < INFINITE_LEVEL ? above : Bits{} + LAST;
        return is_signed ? code | rounded >> 24 : level == 0 ? level : code;
    }
};

using MeanCodes = MomentCodes<true>;
using VarianceCodes = MomentCodes<false>;

template <class T>
struct BothMoments {
    T mean, variance;
};

}  // namespace
}  // namespace zfx
