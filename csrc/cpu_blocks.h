// How a CPU makes and reads blocks. Included by cpu_loops.h, within its namespace.

template <>
struct Codes<VectorLanes> {
    using Value = VectorLanes::Value;
    typedef int Integers __attribute__((vector_size(4 * ZFX_WIDTH)));
    typedef signed char Bytes __attribute__((vector_size(ZFX_WIDTH)));

#if ZFX_WIDTH == 16
    static ZFX_INLINE Integers extend(Bytes bytes) { return Integers(_mm512_cvtepi8_epi32(__m128i(bytes))); }
    static ZFX_INLINE Bytes truncate(Integers codes) { return Bytes(_mm512_cvtepi32_epi8(__m512i(codes))); }
#elif ZFX_WIDTH == 8
    static ZFX_INLINE Integers extend(Bytes bytes) {
        return Integers(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bit_cast<long long>(bytes))));
    }
    static ZFX_INLINE Bytes truncate(Integers codes) {
        const __m256i both = __m256i(codes);
        const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
        return bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
    }
#else
    static ZFX_INLINE Integers extend(Bytes bytes) { return __builtin_convertvector(bytes, Integers); }
    static ZFX_INLINE Bytes truncate(Integers codes) { return __builtin_convertvector(codes, Bytes); }
#endif

    static ZFX_INLINE Value decode(const Block& block, int at) {
        const Integers codes = extend(VectorLanes::read<Bytes>(block.codes + at));
        return from_code(__builtin_convertvector(codes, Value), block.scale);
    }

    static ZFX_INLINE float largest_lane(Value lanes) {
        typedef float Quad __attribute__((vector_size(16)));
        Quad quads[ZFX_WIDTH / 4], best = {};
        memcpy(quads, &lanes, sizeof lanes);
#pragma GCC unroll 4
        for (const Quad quad : quads) best = quad > best ? quad : best;
        const float low = best[0] > best[1] ? best[0] : best[1], high = best[2] > best[3] ? best[2] : best[3];
        return low > high ? low : high;
    }

    static ZFX_INLINE void encode(const Value (&values)[BLOCK / ZFX_WIDTH], Block& block) {
        Value largest = {};
#pragma GCC unroll 4
        for (const Value value : values) largest = larger_finite(largest, value);
        const float inverse = 1.0f / (block.scale = scale_for(largest_lane(largest)));
#pragma GCC unroll 4
        for (int v = 0; v < BLOCK / ZFX_WIDTH; ++v) {
            const Integers codes = __builtin_convertvector(to_code(values[v], inverse), Integers);
            VectorLanes::write(block.codes + v * ZFX_WIDTH, truncate(codes));
        }
    }
};

template <class Source>
void quantize_tiles(const void* packed, Index first, Index last, double*) {
    QuantizeArguments arguments;
    memcpy(&arguments, packed, sizeof arguments);
    for (const Index* tile = arguments.work.tiles + 3 * first; first < last; ++first, tile += 3) {
        const Source source(arguments, tile[1]);
        Block* block = arguments.blocks + tile[2] / BLOCK;
        VectorLanes::Value values[BLOCK / ZFX_WIDTH];
        const Index length = tile[0];
        Index i = 0;
        for (; i + BLOCK <= length; i += BLOCK) {
#pragma GCC unroll 4
            for (int v = 0; v < BLOCK / ZFX_WIDTH; ++v) values[v] = source.template read<VectorLanes>(i + v * ZFX_WIDTH);
            Codes<VectorLanes>::encode(values, *block++);
        }
        if (i < length) {
            float rest[BLOCK] = {};
            for (int j = 0; i + j < length; ++j) rest[j] = source.template read<OneLane>(i + j);
            memcpy(values, rest, sizeof rest);
            Codes<VectorLanes>::encode(values, *block);
        }
    }
}
