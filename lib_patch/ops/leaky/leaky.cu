// y = x + bias, times its channel's slope unless it is positive. Channels-last: a row is a pixel.

#include "elements.cuh"
#include "packs.cuh"

template <int KIND>
DEVICE void leaky(const Job& job, unsigned thread) {
    unsigned column = thread % job.columns;
    Vector<KIND> x = read<KIND>(job, 0, thread), bias = read_optional<KIND>(job, 1, column), y;
#pragma unroll
    for (int i = 0; i < y.SIZE; i++) {
        float value = x.get(i) + bias.get(i);
        y.set(i, value > 0 ? value : value * parameter(job.operands[2], FP32, column * y.SIZE + i, 1.f));
    }
    ((Vector<KIND>*)job.y)[thread] = y;
}

KERNELS(leaky)
