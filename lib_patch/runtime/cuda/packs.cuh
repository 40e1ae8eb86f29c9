// For kernels in which a thread makes one pack of a dense result. The threads form rows of `columns`.

struct Job {  // as in elementwise.py
    void* y;
    const void* operands[4];
    unsigned threads, columns, height, width;
};

template <int KIND>
DEVICE Vector<KIND> read(const Job& job, int operand, unsigned long long index) {
    return in_global((const Vector<KIND>*)job.operands[operand])[index];
}

// Zeros if there is no such operand.
template <int KIND>
DEVICE Vector<KIND> read_optional(const Job& job, int operand, unsigned index) {
    return job.operands[operand] ? read<KIND>(job, operand, index) : Vector<KIND>{};
}

#define KERNEL(name, dtype, KIND)                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS) name##_##dtype(const Job job) { \
        unsigned thread = blockIdx.x * THREADS + threadIdx.x;                             \
        if (thread < job.threads) name<KIND>(job, thread);                                \
    }
#define KERNELS(name) KERNEL(name, float32, FP32) KERNEL(name, float16, FP16) KERNEL(name, bfloat16, BF16)
