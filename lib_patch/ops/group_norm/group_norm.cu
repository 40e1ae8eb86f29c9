// Group norm with a fused add and SiLU.
//
// Layout. A sample is a table of packs, `rows` by `columns`. Channels-last, a pack is 16 bytes of one pixel's
// channels, and rows lie one after another. Contiguous, it is 16 bytes of one channel's pixels, and columns do.
// Where 16 bytes do not divide that axis, a pack is one element. A block takes a tile: `tile_columns` wide and
// `chunk_rows` long.
//
// One thread keeps to one column, so to the same channels, and steps down the tile `tile_rows` at a time.
//
// A large tensor takes three launches. `measure` finds each channel's moments in each chunk, `fold` merges a
// group's and leaves each channel an Affine, and `normalise` applies those. A small one takes `whole`, whose tile
// has whole groups and stays in registers between the one read and the write. `x` may be `y`.

#include "elements.cuh"
#include "moments.cuh"

constexpr int BATCH = 4;  // loads that a thread has in flight

// y = (x - centre) * scale + shift. With `centre` folded into `shift`, a constant tensor would miss its bias.
struct alignas(16) Affine {
    float centre, scale, shift, unused;
};

struct Job {  // as in cuda_tiles.py
    const void* x;
    void* y;
    const void *weight, *bias, *add, *channel_add;
    Moments* moments;  // [sample][channel][chunk]
    Affine* affines;   // [sample][channel]
    long long rows, row_stride, column_stride;
    int columns, channels, group_channels;
    int tile_columns, tile_rows, chunk_rows, tiles_across, chunks;
    int weight_kind, bias_kind, add_kind, channel_add_kind, silu;
    float eps;
};

DEVICE float add_of(const Job& job, long long sample, int channel) {
    return parameter(job.add, job.add_kind, sample * job.channels + channel, 0.f) +
           parameter(job.channel_add, job.channel_add_kind, channel, 0.f);
}

DEVICE Affine affine_of(const Job& job, long long sample, int channel, Moments group) {
    float offset = group.sum / group.count;
    float variance = group.squares / group.count - offset * offset;
    // `variance - variance` makes squares beyond float32 show as NaN, not as a group of zeros.
    float deviation = sqrtf(fmaxf(variance, 0.f) + (variance - variance) + job.eps);
    float scale = parameter(job.weight, job.weight_kind, channel, 1.f) / deviation;
    float add = add_of(job, sample, channel);
    float centre = (group.centre - add) + offset;
    float above_mean = ((centre + add) - group.centre) + lost_in_sum(centre, add) - offset;
    return {centre, scale, parameter(job.bias, job.bias_kind, channel, 0.f) + above_mean * scale, 0.f};
}

// A thread's share of its block's tile. A pack holds LANES channels.
template <class Pack, int LANES>
struct Thread {
    const Job& job;
    long long sample, start, stride;  // the thread's packs are at start + step * stride
    int chunk, first_channel, tile_channels;
    int row, column, steps;  // within the tile

    DEVICE Thread(const Job& job, unsigned tile) : job(job) {
        int first_column = tile % job.tiles_across * job.tile_columns;
        chunk = tile / job.tiles_across % job.chunks;
        sample = tile / job.tiles_across / job.chunks;
        int columns = min(job.tile_columns, job.columns - first_column);
        first_channel = first_column * LANES;
        tile_channels = columns * LANES;

        bool along_rows = job.column_stride == 1;  // neighbouring threads take neighbouring packs
        row = along_rows ? threadIdx.x / job.tile_columns : threadIdx.x % job.tile_rows;
        column = along_rows ? threadIdx.x % job.tile_columns : threadIdx.x / job.tile_rows;
        long long first_row = (long long)chunk * job.chunk_rows;
        int rows = (int)min((long long)job.chunk_rows, job.rows - first_row);
        steps = column < columns && row < job.tile_rows ? (rows - row + job.tile_rows - 1) / job.tile_rows : 0;
        start = sample * job.rows * job.columns + (first_row + row) * job.row_stride +
                (first_column + column) * job.column_stride;
        stride = job.tile_rows * job.row_stride;
    }

    // The next three take the packs from `step` on, as far as there are any.
    template <int N>
    DEVICE void read(Pack (&packs)[N], int step) const {
        const Pack* x = in_global((const Pack*)job.x + start + step * stride);
#pragma unroll
        for (int n = 0; n < N; n++) packs[n] = step + n < steps ? x[n * stride] : Pack{};
    }

    template <int N>
    DEVICE void accumulate(const Pack (&packs)[N], int step, Moments (&lanes)[LANES]) const {
#pragma unroll
        for (int i = 0; i < LANES; i++)
            if (step == 0) lanes[i] = {(float)(steps * (Pack::SIZE / LANES)), packs[0].get(i), 0.f, 0.f};
#pragma unroll
        for (int n = 0; n < N; n++) {
            if (step + n >= steps) break;
#pragma unroll
            for (int i = 0; i < Pack::SIZE; i++) {
                Moments& lane = lanes[i % LANES];
                float offset = packs[n].get(i) - lane.centre;
                lane.sum += offset;
                lane.squares += offset * offset;
            }
        }
    }

    template <int N>
    DEVICE void write(const Pack (&packs)[N], int step, const Affine (&lanes)[LANES]) const {
        Pack* y = (Pack*)job.y + start + step * stride;
#pragma unroll
        for (int n = 0; n < N; n++) {
            if (step + n >= steps) break;
            float values[Pack::SIZE];
#pragma unroll
            for (int i = 0; i < Pack::SIZE; i++) {
                const Affine& lane = lanes[i % LANES];
                values[i] = (packs[n].get(i) - lane.centre) * lane.scale + lane.shift;
            }
            if (job.silu) {  // a branch for each value would stop their exponentials from overlapping
#pragma unroll
                for (float& value : values) value = __fdividef(value, 1.f + __expf(-value));
            }
            Pack result;
#pragma unroll
            for (int i = 0; i < Pack::SIZE; i++) result.set(i, values[i]);
            y[n * stride] = result;
        }
    }

    // From here to `take`, thread i speaks for the tile's channel i.
    DEVICE bool has_channel() const { return (int)threadIdx.x < tile_channels; }
    DEVICE int channel() const { return first_channel + threadIdx.x; }

    // Every thread gives its lanes, and gets its channel's moments over the tile, with `add` in them.
    DEVICE Moments merge_rows(const Moments (&lanes)[LANES]) const {
        // Eight lanes go in two turns, so that three blocks fit the 64 kB of a Turing multiprocessor.
        constexpr int TURN = LANES > 4 ? 4 : LANES;
        __shared__ Moments table[TURN][THREADS + 1];  // + 1 puts the lanes in different banks
        Moments merged = {};
#pragma unroll
        for (int first = 0; first < LANES; first += TURN) {
            if (first) __syncthreads();
            if (row < job.tile_rows && column < job.tile_columns) {
#pragma unroll
                for (int i = 0; i < TURN; i++) table[i][row * job.tile_columns + column] = lanes[first + i];
            }
            __syncthreads();
            if (has_channel() && (int)threadIdx.x % LANES / TURN * TURN == first)
                merged = merge<Alone>(&table[threadIdx.x % TURN][threadIdx.x / LANES], job.tile_rows, job.tile_columns);
        }
        return has_channel() ? shifted(merged, add_of(job, sample, channel())) : merged;
    }

    DEVICE void take(Affine (&lanes)[LANES], const Affine* of_tile) const {
#pragma unroll
        for (int i = 0; i < LANES; i++) lanes[i] = of_tile[column * LANES + i];
    }
};

template <class Pack, int LANES>
DEVICE void measure(const Job& job) {
    Thread<Pack, LANES> me(job, blockIdx.x);
    Moments lanes[LANES] = {};
    for (int step = 0; step < me.steps; step += BATCH) {
        Pack packs[BATCH];
        me.read(packs, step);
        me.accumulate(packs, step, lanes);
    }
    Moments merged = me.merge_rows(lanes);
    if (me.has_channel()) job.moments[(me.sample * job.channels + me.channel()) * job.chunks + me.chunk] = merged;
}

// A block for each sample's group.
extern "C" __global__ void __launch_bounds__(THREADS, 1) fold(const Job job) {
    long long first = (long long)blockIdx.x * job.group_channels;
    Moments group = merge<Together>(job.moments + first * job.chunks, (long long)job.group_channels * job.chunks, 1);
    int groups = job.channels / job.group_channels, first_channel = blockIdx.x % groups * job.group_channels;
    for (int i = threadIdx.x; i < job.group_channels; i += THREADS)
        job.affines[first + i] = affine_of(job, blockIdx.x / groups, first_channel + i, group);
}

template <class Pack, int LANES>
DEVICE void normalise(const Job& job) {
    Thread<Pack, LANES> me(job, gridDim.x - 1 - blockIdx.x);  // backwards: `measure` left the end in the cache
    if (me.steps == 0) return;
    Affine lanes[LANES];
    me.take(lanes, job.affines + me.sample * job.channels + me.first_channel);
    for (int step = 0; step < me.steps; step += BATCH) {
        Pack packs[BATCH];
        me.read(packs, step);
        me.write(packs, step, lanes);
    }
}

template <class Pack, int LANES>
DEVICE void whole(const Job& job) {
    __shared__ Moments of_channel[THREADS];
    __shared__ Affine affines[THREADS];
    Thread<Pack, LANES> me(job, blockIdx.x);
    Pack packs[HELD];
    Moments moments[LANES];
    me.read(packs, 0);
    me.accumulate(packs, 0, moments);
    of_channel[threadIdx.x] = me.merge_rows(moments);
    __syncthreads();
    if (me.has_channel()) {
        const Moments* group = &of_channel[threadIdx.x - threadIdx.x % job.group_channels];
        affines[threadIdx.x] = affine_of(job, me.sample, me.channel(), merge<Alone>(group, job.group_channels, 1));
    }
    __syncthreads();
    if (me.steps == 0) return;
    Affine lanes[LANES];
    me.take(lanes, affines);
    me.write(packs, 0, lanes);
}

// BLOCKS must fit a multiprocessor at once. Left to guess, some compilers spill registers to fit more.
#define KERNEL(pass, BLOCKS, name, ...)                                                          \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) pass##_##name(const Job job) { \
        pass<__VA_ARGS__>(job);                                                                  \
    }
#define PASSES(name, ...) \
    KERNEL(measure, 3, name, __VA_ARGS__) KERNEL(normalise, 3, name, __VA_ARGS__) KERNEL(whole, 1, name, __VA_ARGS__)
#define FORMS(dtype, KIND, Bits)                           \
    PASSES(dtype##_nhwc, Vector<KIND>, Vector<KIND>::SIZE) \
    PASSES(dtype##_nchw, Vector<KIND>, 1)                  \
    PASSES(dtype##_scalar, Scalar<KIND, Bits>, 1)

FORMS(float32, FP32, unsigned)
FORMS(float16, FP16, unsigned short)
FORMS(bfloat16, BF16, unsigned short)
