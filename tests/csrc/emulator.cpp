// Runs csrc/kernels.cu on the host, to be built with sanitizers. Each CUDA thread is a fiber.
//
// Reads launches from stdin, and answers each with the memory as the kernel left it. Every tensor is copied to an
// allocation of its own, of its exact size and alignment, so that a step outside it is reported.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#define __CUDACC__
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct { unsigned x; } threadIdx, blockIdx;

enum State { RUNNING, AT_BARRIER, DONE };
struct Fiber {
    ucontext_t context;
    State state;
    int shuffles;
    double offered[2];  // alternating, since a lane may offer its next value before a neighbour took the last
    char stack[1 << 15];
};
Fiber fibers[1024];
ucontext_t scheduler;
std::function<void()> kernel_body;

void pause_as(State state) {
    fibers[threadIdx.x].state = state;
    swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

void __syncthreads() { pause_as(AT_BARRIER); }

double shuffle(double value, unsigned from) {
    const unsigned self = threadIdx.x, round = fibers[self].shuffles++;
    fibers[self].offered[round % 2] = value;
    pause_as(RUNNING);
    if (from / 32 != self / 32) return value;
    for (unsigned lane = self / 32 * 32; lane < self / 32 * 32 + 32; ++lane)
        if (fibers[lane].shuffles <= int(round)) abort();  // a lane in the mask took no part
    return fibers[from].offered[round % 2];
}

double __shfl_down_sync(unsigned, double value, int distance) { return shuffle(value, threadIdx.x + distance); }
float __shfl_xor_sync(unsigned, float value, int bits) { return shuffle(value, threadIdx.x ^ bits); }
unsigned __shfl_xor_sync(unsigned, unsigned value, int bits) { return shuffle(value, threadIdx.x ^ bits); }

#include "kernels.cu"

// Each warp runs as far ahead of the next as it may, so a missing barrier gives a wrong sum.
void run_block(unsigned threads) {
    for (unsigned t = 0; t < threads; ++t) {
        Fiber& fiber = fibers[t];
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
        fiber.context.uc_link = &scheduler;
        makecontext(&fiber.context, [] { kernel_body(); fibers[threadIdx.x].state = DONE; }, 0);
        fiber.context.uc_stack = {};  // or AddressSanitizer wipes this stack's shadow at every switch
        fiber.state = RUNNING;
        fiber.shuffles = 0;
    }
    for (unsigned waiting = threads; waiting;) {
        for (unsigned warp = 0; warp < threads; warp += 32) {
            for (bool moved = true; moved;) {
                moved = false;
                for (threadIdx.x = warp; threadIdx.x < warp + 32; ++threadIdx.x) {
                    if (fibers[threadIdx.x].state != RUNNING) continue;
                    swapcontext(&scheduler, &fibers[threadIdx.x].context);
                    moved = true;
                }
            }
        }
        waiting = 0;
        for (unsigned t = 0; t < threads; ++t)
            if (fibers[t].state == AT_BARRIER) fibers[t].state = RUNNING, ++waiting;
        if (waiting && waiting != threads) abort();  // only some threads reached a barrier
    }
}

void receive(void* to, size_t size) {
    if (fread(to, 1, size, stdin) != size) exit(0);
}

long long number() {
    long long value;
    receive(&value, sizeof value);
    return value;
}

std::string text() {
    std::string bytes(number(), 0);
    receive(bytes.data(), bytes.size());
    return bytes;
}

template <class Arguments>
std::function<void()> bound(void (*kernel)(Arguments), const std::string& packed) {
    Arguments arguments;
    if (packed.size() != sizeof arguments) abort();
    memcpy(&arguments, packed.data(), sizeof arguments);
    return [=] { kernel(arguments); };
}

int main() {
    struct Region { char *allocation, *start; size_t size; };
    for (;;) {
        const std::string wanted = text();
        std::string packed = text();
        const unsigned blocks = number(), threads = number();
        std::vector<Region> regions(number());
        for (auto& [allocation, start, size] : regions) {
            const size_t misalignment = number();
            size = number();
            allocation = static_cast<char*>(malloc(misalignment + size));
            ASAN_POISON_MEMORY_REGION(allocation, misalignment);
            receive(start = allocation + misalignment, size);
            const unsigned long long pointer = reinterpret_cast<unsigned long long>(start) - number();
            for (auto uses = number(); uses; --uses) memcpy(&packed[number()], &pointer, sizeof pointer);
        }
        kernel_body = nullptr;
#define BIND(name, ...) if (wanted == #name) kernel_body = bound(zfx::name, packed);
        ZFX_EACH_KERNEL(BIND)
        ZFX_EACH_QUANTIZER(BIND)
        ZFX_EACH_DEQUANTIZER(BIND)
        BIND(finish_norm)
        if (!blocks) abort();  // CUDA refuses an empty grid
        for (blockIdx.x = blocks; blockIdx.x--;) run_block(threads);
        for (auto& region : regions) {
            fwrite(region.start, 1, region.size, stdout);
            free(region.allocation);
        }
        fflush(stdout);
    }
}
