// Makes CUDA source into host code. driver.cpp runs it, a fiber for each thread.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

struct Position {
    unsigned x;
};
extern Position threadIdx, blockIdx, gridDim;
void wait_at_barrier(int line);

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(...)
#define __isGlobal(...) true
#define __syncthreads() wait_at_barrier(__LINE__)
// This gathers all shared memory in the library's thread-local segment, where the driver can poison it.
#define __shared__ static thread_local

using std::min;

template <class To, class From>
To same_bits(From from) {
    To to;
    static_assert(sizeof to == sizeof from);
    memcpy(&to, &from, sizeof to);
    return to;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __expf(float x) { return exp2f(x * 1.44269504f); }
inline float __fdividef(float a, float b) { return a * (fabsf(b) > 0x1p126f ? 0.f : 1.f / b); }

// For the two lines of inline PTX.
inline float from_half(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short to_half(float value) { return same_bits<unsigned short>((_Float16)value); }
