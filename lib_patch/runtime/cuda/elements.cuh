// Reading and writing fp32, fp16 and bf16 as floats. NVRTC comes with no cuda_fp16.h.

#define DEVICE __device__ __forceinline__

#ifdef __CUDACC__
DEVICE float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

// From sm_100 on, the compiler does not always work this out, and takes slower loads.
template <class T>
DEVICE const T* in_global(const T* pointer) {
    bool is_global = __isGlobal(pointer);
    __builtin_assume(is_global);
    return pointer;
}

// A 16-bit element is the low half of `bits`.
DEVICE float widen(unsigned bits, int kind) {
    if (kind == FP16) return from_half((unsigned short)bits);
    return __uint_as_float(kind == BF16 ? bits << 16 : bits);
}

DEVICE unsigned narrow(float value, int kind) {
    if (kind == FP16) return to_half(value);
    unsigned bits = __float_as_uint(value);
    if (kind == FP32) return bits;
    // Round to nearest even. The carry could turn a NaN into a number.
    return value != value ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
}

// An element of a small optional tensor whose kind is known only at run time.
DEVICE float parameter(const void* tensor, int kind, long long index, float if_absent) {
    if (!tensor) return if_absent;
    return widen(kind == FP32 ? ((const unsigned*)tensor)[index] : ((const unsigned short*)tensor)[index], kind);
}

// 16 bytes of elements, which move in one instruction.
template <int KIND>
struct alignas(16) Vector {
    static constexpr int SIZE = KIND == FP32 ? 4 : 8;
    unsigned words[4];

    DEVICE float get(int i) const { return widen(KIND == FP32 ? words[i] : words[i / 2] >> i % 2 * 16, KIND); }

    // In order, from element 0.
    DEVICE void set(int i, float value) {
        if (KIND == FP32) words[i] = narrow(value, KIND);
        else if (i % 2 == 0) words[i / 2] = narrow(value, KIND);
        else words[i / 2] |= narrow(value, KIND) << 16;
    }
};

// One element with the same interface, for sizes that vectors do not divide.
template <int KIND, class Bits>
struct Scalar {
    static constexpr int SIZE = 1;
    Bits bits;

    DEVICE float get(int) const { return widen(bits, KIND); }
    DEVICE void set(int, float value) { bits = (Bits)narrow(value, KIND); }
};
