// What a kernel is called with: one struct, packed by runtime/kernels/compiled.py, the same on CPU and CUDA.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>
#include <string.h>
#endif

namespace zfx {

using Index = long long;

struct BFloat16 { unsigned short bits; };
struct Float16 { unsigned short bits; };
enum Format : Index { FP32, BF16, FP16 };

// Starts every struct below. A tile is a table row, cut short: a length, then the row's offsets.
struct Work {
    const Index* tiles;
    Index tile_count;
    float* norm;        // null, or receives the sum of squares
    double* tile_sums;  // scratch, one a tile, when there is a norm
};

struct CombineArguments {
    Work work;
    const void* source;
    void* target;
    const void* parts;
    Index part_count;
    Index part_stride;
    const float* scale_by;
    double scale;
    Index add;
};

struct NormArguments {
    Work work;
    const void* source;
};

struct UpdateArguments {
    Work work;
    float* master;
    const void* grad;
    float* moments[3];  // null where the rule has none
    void* weight;
    Format weight_format;
    const float* steps;
    const float* lr;
    const float* control;  // inverse loss scale, clip factor, skip flag
};

// Constants are doubles because 1 - beta keeps few digits when beta is a float.
struct AdamArguments : UpdateArguments {
    double beta1, beta2, eps, weight_decay;
    Index decoupled, maximize;
};

// The first two moments point to bytes.
struct Adam8Arguments : AdamArguments {
    short* floors[2];
};

struct SgdArguments : UpdateArguments {
    double momentum, dampening, weight_decay;
    Index nesterov, maximize;
};

}  // namespace zfx
