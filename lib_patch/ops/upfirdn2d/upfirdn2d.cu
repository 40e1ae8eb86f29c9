// upfirdn2d in polyphase form: only real pixels are read, and no stuffed zero exists.
//
// Layout. A tensor is a list of planes, each of rows of pixels, and a pixel is `lanes` packs. Contiguous, a plane is
// a channel and a pixel one element. Channels-last, a plane is a sample, and a pack 16 bytes of channels or just one.
// Neighbouring threads take neighbouring packs of an output row.
//
// One thread of `any_taps` makes one element, for any kernel. One thread of `four_taps` makes a tile one pack
// wide and several rows high, in registers: it reads each input row once, and adds it to every output that it reaches.

#include "elements.cuh"

struct Axis {  // as in fir.py
    long long size, taps, up, down, before, out;
};

struct Job {  // as in upfirdn2d.py
    const void* x;
    void* y;
    const void* weights;  // [vertical.taps][horizontal.taps], not flipped
    Axis vertical, horizontal;
    long long lanes, strips, threads;
};

// The inputs that one output reads, and the weight of the first. Those of the others lie `up` before it.
struct Span {
    long long first, count, weight;

    DEVICE Span(const Axis& axis, long long output) {
        long long position = output * axis.down - axis.before;
        first = position > 0 ? (position + axis.up - 1) / axis.up : 0;
        weight = axis.taps - 1 - (first * axis.up - position);
        count = weight < 0 ? 0 : min(weight / axis.up + 1, axis.size - first);
    }
};

struct Double {
    double value;

    DEVICE double get(int) const { return value; }
    DEVICE void set(int, double sum) { value = sum; }
};

template <class Pack, class Real>
DEVICE void any_taps(const Job& job) {
    long long index = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (index >= job.threads) return;
    const Axis &vertical = job.vertical, &horizontal = job.horizontal;
    long long pixel = index / job.lanes, row = pixel / horizontal.out, plane = row / vertical.out;
    Span rows(vertical, row - plane * vertical.out), columns(horizontal, pixel - row * horizontal.out);

    Real sum = 0;
    for (long long m = 0; m < rows.count; m++) {
        long long first = (plane * vertical.size + rows.first + m) * horizontal.size + columns.first;
        const Pack* x = in_global((const Pack*)job.x + first * job.lanes + (index - pixel * job.lanes));
        const Real* weights = (const Real*)job.weights + (rows.weight - m * vertical.up) * horizontal.taps;
        for (long long n = 0; n < columns.count; n++)
            sum += weights[columns.weight - n * horizontal.up] * x[n * job.lanes].get(0);
    }
    ((Pack*)job.y)[index].set(0, sum);
}

// A 4 x 4 kernel, with the same factors on both axes. The launcher sees that sizes and `threads` fit in 31 bits.
// LANES is 1 for contiguous tensors, whose taps then share an address register, or 0 for any number.
template <class Pack, int LANES, int UP, int DOWN>
DEVICE void four_taps(const Job& job) {
    constexpr int ROWS = (Pack::SIZE == 1 ? SCALAR_ROWS : VECTOR_ROWS) * UP / DOWN, REACH = 4 / UP;
    constexpr int IN_ROWS = ((ROWS - 1) * DOWN + 3) / UP + 1;
    unsigned index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= job.threads) return;
    int lanes = LANES ? LANES : job.lanes;
    int height = job.vertical.size, width = job.horizontal.size, out_height = job.vertical.out;
    unsigned row_packs = (int)job.horizontal.out * lanes, strips = job.strips;
    unsigned pack = index % row_packs, strip = index / row_packs % strips, plane = index / row_packs / strips;

    // Across, a thread's phase picks its weights. Down, every tile starts in phase 0, so its taps are constants.
    int position = (int)(pack / lanes) * DOWN - (int)job.horizontal.before;
    int phase = position & (UP - 1), first_column = (position + phase) / UP;
    int first_output = (int)strip * ROWS - ((int)job.vertical.before & (UP - 1));
    int first_row = (first_output * DOWN - (int)job.vertical.before) / UP;
    float weights[4][REACH];
#pragma unroll
    for (int i = 0; i < 4 * REACH; i++)
        weights[i / REACH][i % REACH] = ((const float*)job.weights)[15 - phase - i * UP];

    long long row_stride = (long long)width * lanes;
    long long corner = ((long long)plane * height + first_row) * row_stride + (long long)first_column * lanes;
    const Pack* x = in_global((const Pack*)job.x) + corner + pack % lanes;
    float sums[ROWS][Pack::SIZE] = {};
#pragma unroll
    for (int row = 0; row < IN_ROWS; row++) {
#pragma unroll
        for (int n = 0; n < REACH; n++) {
            bool inside = (unsigned)(first_row + row) < height && (unsigned)(first_column + n) < width;
            Pack in = inside ? x[row * row_stride + n * lanes] : Pack{};
#pragma unroll
            for (int output = 0; output < ROWS; output++) {
                int tap = row * UP - output * DOWN;
                if (tap < 0 || tap >= 4) continue;
#pragma unroll
                for (int i = 0; i < Pack::SIZE; i++) sums[output][i] += weights[tap][n] * in.get(i);
            }
        }
    }

    Pack* y = (Pack*)job.y + ((long long)plane * out_height + first_output) * row_packs + pack;
#pragma unroll
    for (int output = 0; output < ROWS; output++) {
        Pack result;
#pragma unroll
        for (int i = 0; i < Pack::SIZE; i++) result.set(i, sums[output][i]);
        if ((unsigned)(first_output + output) < out_height) y[(long long)output * row_packs] = result;
    }
}

// A thread has its whole tile's loads in flight. Asking for more blocks at once makes compilers spill.
#define KERNEL(name, ...) \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) name(const Job job) { __VA_ARGS__(job); }
#define CASES(name, ...)                              \
    KERNEL(up2_##name, four_taps<__VA_ARGS__, 2, 1>)  \
    KERNEL(blur_##name, four_taps<__VA_ARGS__, 1, 1>) \
    KERNEL(down2_##name, four_taps<__VA_ARGS__, 1, 2>)
#define FORMS(dtype, KIND, Bits)                             \
    KERNEL(any_##dtype, any_taps<Scalar<KIND, Bits>, float>) \
    CASES(dtype##_vector, Vector<KIND>, 0)                   \
    CASES(dtype##_scalar, Scalar<KIND, Bits>, 0)             \
    CASES(dtype##_planar, Scalar<KIND, Bits>, 1)

FORMS(float32, FP32, unsigned)
FORMS(float16, FP16, unsigned short)
FORMS(bfloat16, BF16, unsigned short)
KERNEL(any_float64, any_taps<Double, double>)
