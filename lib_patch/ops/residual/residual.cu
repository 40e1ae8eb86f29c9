// y = (a + bias of a) + (b + bias of b), channels-last. A row is a pixel.

#include "elements.cuh"
#include "packs.cuh"

template <int KIND>
DEVICE void residual(const Job& job, unsigned thread) {
    unsigned column = thread % job.columns;
    Vector<KIND> a = read<KIND>(job, 0, thread), b = read<KIND>(job, 1, thread), y;
    Vector<KIND> a_bias = read_optional<KIND>(job, 2, column), b_bias = read_optional<KIND>(job, 3, column);
#pragma unroll
    for (int i = 0; i < y.SIZE; i++) y.set(i, (a.get(i) + a_bias.get(i)) + (b.get(i) + b_bias.get(i)));
    ((Vector<KIND>*)job.y)[thread] = y;
}

KERNELS(residual)
