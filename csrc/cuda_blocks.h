// How a GPU makes and reads blocks: eight neighbouring threads share one. Included by kernels.cu, within its namespace.

template <>
struct Codes<WideLanes> {
    struct Words { unsigned low, high; };  // a block is aligned to 4 bytes only
    struct Bytes { signed char lane[PACK]; };

    static ZFX_INLINE Floats decode(const Block& block, int at) {
        const Bytes codes = bit_cast<Bytes>(*reinterpret_cast<const Words*>(block.codes + at));
        Floats values;
#pragma unroll
        for (int l = 0; l < PACK; ++l) values.lane[l] = from_code(float(codes.lane[l]), block.scale);
        return values;
    }

    static ZFX_INLINE void encode(Floats values, float scale, Block& block, int at) {
        Bytes codes;
#pragma unroll
        for (int l = 0; l < PACK; ++l) codes.lane[l] = static_cast<signed char>(to_code(values.lane[l], 1.0f / scale));
        *reinterpret_cast<Words*>(block.codes + at) = bit_cast<Words>(codes);
        if (at == 0) block.scale = scale;
    }
};

template <class Source>
ZFX_INLINE void quantize_tile(const QuantizeArguments& arguments) {
    const Index* tile = arguments.work.tiles + Index(blockIdx.x) * 3;
    const Source source(arguments, tile[1]);
    Block* blocks = arguments.blocks + tile[2] / BLOCK;
    const int length = int(tile[0]);

    // A warp leaves the loop as one, since all of it takes part in each shuffle.
#pragma unroll 1
    for (int i = threadIdx.x * PACK; i - i % (WARP * PACK) < length; i += THREADS * PACK) {
        Floats values;
        if (i + PACK <= length && source.is_aligned(ACCESS_BYTES)) {
            values = source.template read<WideLanes>(i);
        } else {
#pragma unroll
            for (int l = 0; l < PACK; ++l) values.lane[l] = i + l < length ? source.template read<OneLane>(i + l) : 0;
        }
        float largest = 0;
#pragma unroll
        for (int l = 0; l < PACK; ++l) largest = larger_finite(largest, values.lane[l]);
#pragma unroll
        for (int distance = 1; distance < BLOCK / PACK; distance *= 2)
            largest = larger_finite(largest, __shfl_xor_sync(0xffffffffu, largest, distance));
        if (i - i % BLOCK < length) Codes<WideLanes>::encode(values, scale_for(largest), blocks[i / BLOCK], i % BLOCK);
    }
}
