// The root-mean-square norm of channels-last pixels. A thread holds one pack, 16 bytes, and a block whole pixels.

#include "elements.cuh"

struct Job {  // as in cuda.py
    const void* x;
    void* y;
    const float* weight;
    long long packs;
    int columns, silu;
    float eps;
};

template <int KIND>
DEVICE void rms_norm(const Job& job) {
    __shared__ float sums[THREADS];
    int in_block = THREADS / job.columns * job.columns, column = threadIdx.x % job.columns;
    long long index = (long long)blockIdx.x * in_block + threadIdx.x;
    bool has_pack = threadIdx.x < in_block && index < job.packs;
    Vector<KIND> x = {}, y;
    if (has_pack) x = in_global((const Vector<KIND>*)job.x)[index];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < x.SIZE; i++) sum += x.get(i) * x.get(i);
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (!has_pack) return;

    sum = 0;
    for (int i = 0; i < job.columns; i++) sum += sums[threadIdx.x - column + i];
    float scale = 1.f / sqrtf(sum / (job.columns * x.SIZE) + 0 * sum + job.eps);  // an overflow must show as NaN
#pragma unroll
    for (int i = 0; i < x.SIZE; i++) {
        float value = x.get(i) * scale * parameter(job.weight, FP32, column * x.SIZE + i, 1.f);
        y.set(i, job.silu ? __fdividef(value, 1.f + __expf(-value)) : value);
    }
    ((Vector<KIND>*)job.y)[index] = y;
}

#define KERNEL(dtype, KIND) \
    extern "C" __global__ void __launch_bounds__(THREADS) rms_norm_##dtype(const Job job) { rms_norm<KIND>(job); }
KERNEL(float32, FP32) KERNEL(float16, FP16) KERNEL(bfloat16, BF16)
