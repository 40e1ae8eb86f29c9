// y = value * gelu(gate), with the exact GELU. A row of the input holds a row's values, then its gates.

#include "elements.cuh"
#include "packs.cuh"

template <int KIND>
DEVICE void geglu(const Job& job, unsigned thread) {
    unsigned long long index = (unsigned long long)thread + thread / job.columns * job.columns;
    Vector<KIND> values = read<KIND>(job, 0, index), gates = read<KIND>(job, 0, index + job.columns), y;
#pragma unroll
    for (int i = 0; i < y.SIZE; i++) {
        float gate = gates.get(i);
        y.set(i, values.get(i) * (0.5f * gate * (1.f + erff(gate * 0.70710678f))));
    }
    ((Vector<KIND>*)job.y)[thread] = y;
}

KERNELS(geglu)
