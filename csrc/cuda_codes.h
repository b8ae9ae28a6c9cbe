// How a GPU walks 8-bit moments. Included by kernels.cu, within its namespace.

ZFX_INLINE unsigned largest_in_warp(unsigned value) {
    for (int distance = WARP / 2; distance; distance /= 2) {
        const unsigned other = __shfl_xor_sync(0xffffffffu, value, distance);
        value = other > value ? other : value;
    }
    return value;
}

// A warp takes a block of codes, and a thread a pack of it. The levels wait in registers for the block's floor.
template <class Grad>
ZFX_INLINE void walk(const Adam8<Grad>& adam, int length, const Work& work) {
    static_assert(MOMENT_BLOCK == WARP * PACK);
    using Packed = unsigned long long;
    const auto& update = adam.update;
    if (update.skip) return walk(update, length, work);

    AlignedAfter after{(PACK - adam.skipped % PACK) % PACK};
    update.streams(after);
    const Packed addresses = Packed(adam.codes.mean + after.head) | Packed(adam.codes.variance + after.head);
    const bool aligned = after.aligned && addresses % PACK == 0;

#pragma unroll 1
    for (int block = threadIdx.x / WARP; block * MOMENT_BLOCK - adam.skipped < length; block += THREADS / WARP) {
        const int first = block * MOMENT_BLOCK - adam.skipped + int(threadIdx.x % WARP) * PACK;
        const bool is_wide = aligned && first >= 0 && first + PACK <= length;
        BothMoments<unsigned> floor{unsigned(adam.floors.mean[block]), unsigned(adam.floors.variance[block])}, top{};
        BothMoments<unsigned> levels[PACK] = {};
        Floats values{}, gradients{};
        if (is_wide) {
            values = WideLanes::load(update.master + first);
            gradients = WideLanes::load(update.grad + first);
            const Packed means = *reinterpret_cast<const Packed*>(adam.codes.mean + first);
            const Packed variances = *reinterpret_cast<const Packed*>(adam.codes.variance + first);
#pragma unroll
            for (int l = 0; l < PACK; ++l)
                levels[l] = {unsigned(means >> 8 * l) & 255, unsigned(variances >> 8 * l) & 255};
        }
#pragma unroll
        for (int l = 0; l < PACK; ++l) {
            const int i = first + l;
            if (i < 0 || i >= length) continue;
            if (!is_wide) {
                values.lane[l] = update.master[i];
                gradients.lane[l] = widen(update.grad[i]);
                levels[l] = {adam.codes.mean[i], adam.codes.variance[i]};
            }
            values.lane[l] = adam.template advance<OneLane>(values.lane[l], gradients.lane[l], levels[l], floor,
                                                            adam.dither_at(i), top);
        }
        floor = {MeanCodes::floor_below(largest_in_warp(top.mean)),
                 VarianceCodes::floor_below(largest_in_warp(top.variance))};
        if (threadIdx.x % WARP == 0) {
            adam.floors.mean[block] = short(floor.mean);
            adam.floors.variance[block] = short(floor.variance);
        }
        Packed means = 0, variances = 0;
#pragma unroll
        for (int l = 0; l < PACK; ++l) {
            const int i = first + l;
            const unsigned mean = MeanCodes::encode(levels[l].mean, floor.mean);
            const unsigned variance = VarianceCodes::encode(levels[l].variance, floor.variance);
            means |= Packed(mean) << 8 * l;
            variances |= Packed(variance) << 8 * l;
            if (is_wide || i < 0 || i >= length) continue;
            adam.codes.mean[i] = mean;
            adam.codes.variance[i] = variance;
            update.template store_weight<OneLane>(i, update.master[i] = values.lane[l]);
        }
        if (is_wide) {
            *reinterpret_cast<Packed*>(adam.codes.mean + first) = means;
            *reinterpret_cast<Packed*>(adam.codes.variance + first) = variances;
            update.template store_weight<WideLanes>(first, WideLanes::store(update.master + first, values));
        }
    }
}
