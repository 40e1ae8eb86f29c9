// The mean and variance of a set of values, from those of its parts, in float32 and a fixed order.

// Sums are of offsets from a nearby `centre`, so a large mean cancels nothing.
struct alignas(16) Moments {
    float count, centre, sum, squares;
};

// The same values measured from `centre`, which lies `gap` below the old one.
DEVICE Moments recentred(Moments m, float centre, float gap) {
    float sum = m.sum + m.count * gap;
    return {m.count, centre, sum, m.squares + gap * (m.sum + sum)};
}

// What the float sum a + b rounds away (Knuth's two-sum).
DEVICE float lost_in_sum(float a, float b) {
    float sum = a + b, taken = sum - a;
    return (a - (sum - taken)) + (b - taken);
}

// The moments after adding `add` to every value.
DEVICE Moments shifted(Moments m, float add) { return recentred(m, m.centre + add, lost_in_sum(m.centre, add)); }

struct alignas(8) Pair {
    float a, b;
};

// Who shares a merge: one thread alone, or the whole block, whose threads all get the result.
struct Alone {
    static DEVICE int rank() { return 0; }
    static constexpr int SIZE = 1;
    static DEVICE Pair total(Pair mine) { return mine; }
};

struct Together {
    static DEVICE int rank() { return threadIdx.x; }
    static constexpr int SIZE = THREADS;

    static DEVICE Pair total(Pair mine) {
        constexpr int RUNS = 16;
        __shared__ Pair of_thread[THREADS], of_run[RUNS];
        of_thread[threadIdx.x] = mine;
        __syncthreads();
        if (threadIdx.x < RUNS) {
            Pair run = {0, 0};
            for (int i = threadIdx.x; i < THREADS; i += RUNS) run = {run.a + of_thread[i].a, run.b + of_thread[i].b};
            of_run[threadIdx.x] = run;
        }
        __syncthreads();
        Pair all = {0, 0};
        for (int i = 0; i < RUNS; i++) all = {all.a + of_run[i].a, all.b + of_run[i].b};
        return all;
    }
};

// Merge `count` parts that lie `stride` apart: find their mean roughly, then measure them all from there.
template <class Team, class Index>
DEVICE Moments merge(const Moments* parts, Index count, int stride) {
    float origin = parts[0].centre;
    Pair rough = {0, 0};
#pragma unroll 8
    for (Index i = Team::rank(); i < count; i += Team::SIZE) {
        Moments part = parts[i * stride];
        rough = {rough.a + part.count, rough.b + recentred(part, origin, part.centre - origin).sum};
    }
    rough = Team::total(rough);

    float centre = origin + rough.b / rough.a;
    Pair exact = {0, 0};
#pragma unroll 8
    for (Index i = Team::rank(); i < count; i += Team::SIZE) {
        Moments part = parts[i * stride];
        part = recentred(part, centre, part.centre - centre);
        exact = {exact.a + part.sum, exact.b + part.squares};
    }
    exact = Team::total(exact);
    return {rough.a, centre, exact.a, exact.b};
}
