// How a GPU walks a tile: one block each. Compiled by NVRTC, and needs no header from the CUDA toolkit.
#include "arithmetic.h"
#include "blocks.h"

namespace zfx {
namespace {

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int ACCESS_BYTES = 16;
constexpr int PACK = 8;  // one access of a 16-bit format, two of fp32

struct Floats {
    float lane[PACK];
};

#define ZFX_LANEWISE(signature, expression)                         \
    ZFX_INLINE Floats signature {                                   \
        Floats result;                                              \
        _Pragma("unroll")                                           \
        for (int l = 0; l < PACK; ++l) result.lane[l] = expression; \
        return result;                                              \
    }

ZFX_LANEWISE(operator+(Floats a, Floats b), a.lane[l] + b.lane[l])
ZFX_LANEWISE(operator-(Floats a, Floats b), a.lane[l] - b.lane[l])
ZFX_LANEWISE(operator*(Floats a, Floats b), a.lane[l] * b.lane[l])
ZFX_LANEWISE(operator/(Floats a, Floats b), a.lane[l] / b.lane[l])
ZFX_LANEWISE(operator+(Floats a, float b), a.lane[l] + b)
ZFX_LANEWISE(operator*(Floats a, float b), a.lane[l] * b)

struct WideLanes {
    using Value = Floats;

    template <class T>
    struct Pack {
        uint4 accesses[PACK * sizeof(T) / ACCESS_BYTES];
    };

    template <class T>
    struct Elements {
        T lane[PACK];
    };

    template <class T>
    static ZFX_INLINE Pack<T> read(const T* from) {
        Pack<T> pack;
#pragma unroll
        for (int a = 0; a < int(sizeof pack) / ACCESS_BYTES; ++a)
            pack.accesses[a] = reinterpret_cast<const uint4*>(from)[a];
        return pack;
    }

    template <class T>
    static ZFX_INLINE void write(T* to, Pack<T> pack) {
#pragma unroll
        for (int a = 0; a < int(sizeof pack) / ACCESS_BYTES; ++a) reinterpret_cast<uint4*>(to)[a] = pack.accesses[a];
    }

    template <class T>
    static ZFX_LANEWISE(widened(Elements<T> elements), widen(elements.lane[l]))
    static ZFX_LANEWISE(root(Floats a), OneLane::root(a.lane[l]))
    static ZFX_LANEWISE(larger(Floats a, Floats b), OneLane::larger(a.lane[l], b.lane[l]))

    template <class T>
    static ZFX_INLINE Floats load(const T* from) { return widened(bit_cast<Elements<T>>(read(from))); }

    template <class T>
    static ZFX_INLINE Floats store(T* to, Floats value) {
        Elements<T> elements;
#pragma unroll
        for (int l = 0; l < PACK; ++l) narrow(value.lane[l], elements.lane[l]);
        write(to, bit_cast<Pack<T>>(elements));
        return widened(elements);
    }

    template <class T>
    static ZFX_INLINE void copy(T* to, const T* from) { write(to, read(from)); }
};

template <class T>
ZFX_INLINE int elements_to_boundary(const T* pointer) {
    return int((0 - reinterpret_cast<unsigned long long>(pointer)) % ACCESS_BYTES / sizeof(T));
}

// If skipping some elements aligns every array at once, the longest skip that any one needs does.
struct LongestHead {
    int head = 0;
    template <class T>
    ZFX_INLINE void operator()(const T* pointer) {
        if (elements_to_boundary(pointer) > head) head = elements_to_boundary(pointer);
    }
};

struct AlignedAfter {
    int head;
    bool aligned = true;
    template <class T>
    ZFX_INLINE void operator()(const T* pointer) {
        aligned &= (head - elements_to_boundary(pointer)) * sizeof(T) % ACCESS_BYTES == 0;
    }
};

// Adds in a fixed order. Only thread 0 gets the sum.
ZFX_INLINE double block_sum(double value) {
    __shared__ double warp_sums[THREADS / WARP];
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_down_sync(0xffffffffu, value, distance);
    if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = value;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int warp = 1; warp < THREADS / WARP; ++warp) value += warp_sums[warp];
    return value;
}

template <class Operation>
ZFX_INLINE void walk(const Operation& operation, int length, const Work& work) {
    LongestHead longest;
    operation.streams(longest);
    AlignedAfter after{longest.head};
    operation.streams(after);
    const int head = after.head;
    const int packed = after.aligned && length > head ? (length - head) / PACK * PACK : 0;

    float squares = 0;
#pragma unroll 1
    for (int i = threadIdx.x * PACK; i < packed; i += THREADS * PACK) {
        const Floats values = operation.template apply<WideLanes>(head + i);
#pragma unroll
        for (int l = 0; l < PACK; ++l) squares += values.lane[l] * values.lane[l];
    }
    // The ends, or the whole tile when its arrays can't be aligned together. These accesses still coalesce.
#pragma unroll 1
    for (int i = threadIdx.x; i < length - packed; i += THREADS) {
        const float value = operation.template apply<OneLane>(i < head ? i : i + packed);
        squares += value * value;
    }

    if (Operation::measures && work.norm) {
        const double sum = block_sum(squares);
        if (threadIdx.x == 0) work.tile_sums[blockIdx.x] = sum;
    }
}

#include "cuda_blocks.h"
#include "cuda_codes.h"

template <class Operation>
ZFX_INLINE void run_tile(const typename Operation::Arguments& arguments) {
    const Index* tile = arguments.work.tiles + Index(blockIdx.x) * Operation::columns;
    walk(Operation(arguments, tile), int(tile[0]), arguments.work);  // a tile is short; its offsets are 64-bit
}

}  // namespace

// Asking for just two resident blocks keeps ptxas from spilling to fit in a third.
#define ZFX_DEFINE(name, ...)                                                                               \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) name(const __VA_ARGS__::Arguments arguments) { \
        run_tile<__VA_ARGS__>(arguments);                                                                   \
    }
ZFX_EACH_KERNEL(ZFX_DEFINE)
ZFX_EACH_DEQUANTIZER(ZFX_DEFINE)

#define ZFX_DEFINE_QUANTIZER(name, ...)                                                                \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) name(const QuantizeArguments arguments) { \
        quantize_tile<__VA_ARGS__>(arguments);                                                         \
    }
ZFX_EACH_QUANTIZER(ZFX_DEFINE_QUANTIZER)

// One block, launched after a kernel that measures. A second launch needs no atomics, so the order is fixed.
extern "C" __global__ void __launch_bounds__(THREADS) finish_norm(const Work work) {
    double sum = 0;
    for (Index tile = threadIdx.x; tile < work.tile_count; tile += THREADS) sum += work.tile_sums[tile];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *work.norm = float(sum);
}

}  // namespace zfx
