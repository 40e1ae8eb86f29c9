// What the counting and the simulated GPU share: a "cuda" device that needs no driver. streams.py drives its streams.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
using namespace at;
using std::optional;
using Ints = IntArrayRef;

static const Device CARD(kCUDA, 0);
constexpr c10::DispatchKeySet KEYS(c10::DispatchKey::CUDA);
extern c10::Allocator* const memory;

static thread_local long stream;
extern "C" {
long captured_stream = -1, is_broken, generator_is_captured;
long current_stream(long) { return stream; }
void set_stream(long chosen) { stream = chosen; }
}
static bool is_capturing() { return stream == captured_stream; }

// For a call that makes the host wait, or that copies between the host and the card.
static void forbid_in_capture() {
    is_broken |= is_capturing();
    TORCH_CHECK(!is_capturing(), "CUDA error: operation not permitted when stream is capturing");
}

struct Guard : c10::impl::DeviceGuardImplInterface {
    DeviceType type() const override { return kCUDA; }
    Device exchangeDevice(Device) const override { return CARD; }
    Device getDevice() const override { return CARD; }
    void setDevice(Device) const override {}
    void uncheckedSetDevice(Device) const noexcept override {}
    Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, CARD); }
    Stream exchangeStream(Stream s) const noexcept override { return s; }
    DeviceIndex deviceCount() const noexcept override { return 1; }
} guard;

static Tensor make(Ints size, ScalarType type, MemoryFormat format = MemoryFormat::Contiguous) {
    return at::detail::empty_generic(size, memory, KEYS, type, format);
}

#define OPTIONS optional<ScalarType> t, optional<Layout>, optional<Device>, optional<bool>
static void plug_in(torch::Library& m) {
    c10::impl::device_guard_impl_registry[(int)kCUDA].store(&guard);
    m.impl("empty.memory_format", [](Ints s, OPTIONS, optional<MemoryFormat> f) {
        return make(s, t.value_or(kFloat), f.value_or(MemoryFormat::Contiguous));
    });
    m.impl("empty_strided", [](Ints s, Ints strides, OPTIONS) -> Tensor {
        return at::detail::empty_strided_generic(s, strides, memory, KEYS, t.value_or(kFloat));
    });
}
