// Spread the four phases of a doubled picture over its pixels, and add a bias. `interleave` in reference.py defines it.
//
// The input is channels-last, `height` by `width`, and each of its channels comes as four phases in a row. A thread
// reads four packs of one pixel, which hold the phases of one pack of channels, and writes each phase to its pixel.

#include "elements.cuh"
#include "packs.cuh"

template <int KIND>
DEVICE void upsample(const Job& job, unsigned thread) {
    unsigned column = thread % job.columns, pixel = thread / job.columns;
    unsigned left = pixel % job.width, top = pixel / job.width % job.height, sample = pixel / job.width / job.height;
    unsigned height = 2 * job.height - 2, width = 2 * job.width - 2;
    Vector<KIND> packs[4], bias = read_optional<KIND>(job, 1, column);
#pragma unroll
    for (int n = 0; n < 4; n++) packs[n] = read<KIND>(job, 0, 4ull * thread + n);
#pragma unroll
    for (int phase = 0; phase < 4; phase++) {
        unsigned row = 2 * top - phase / 2, place = 2 * left - phase % 2;  // -1 wraps round, and is left out too
        if (row >= height || place >= width) continue;
        Vector<KIND> y;
#pragma unroll
        for (int i = 0; i < y.SIZE; i++)
            y.set(i, packs[(4 * i + phase) / y.SIZE].get((4 * i + phase) % y.SIZE) + bias.get(i));
        ((Vector<KIND>*)job.y)[(((unsigned long long)sample * height + row) * width + place) * job.columns + column] = y;
    }
}

KERNELS(upsample)
