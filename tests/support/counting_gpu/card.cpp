// A "cuda" device with no memory. Torch's kernels and NVIDIA's driver only make their results and count launches.
// An operation that a model needs, and this file lacks, fails with "no kernel" or a missing driver: add a line for it.
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

extern "C" {
long launches, used, peak;
}
static void launch(int n = 1) { launches += is_capturing() ? 0 : n; }

struct Counting : c10::Allocator {
    size_t next = 1ull << 48;
    DataPtr allocate(size_t n) override {
        void* p = (void*)next;
        next += (n + 511) / 512 * 512;
        peak = std::max(peak, used += n);
        return {p, (void*)n, [](void* bytes) { used -= (long)bytes; }, CARD};
    }
    void copy_data(void*, const void*, size_t) const override {}
} counting_gpu;
c10::Allocator* const memory = &counting_gpu;

static Tensor like(const Tensor& x, Ints size) { return make(size, x.scalar_type()); }
static Tensor unary(const Tensor& x) {
    Tensor y;
    auto it = TensorIterator::unary_op(y, x);
    launch();
    return it.output();
}
static Tensor binary(const Tensor& a, const Tensor& b) {
    Tensor y;
    auto it = TensorIterator::borrowing_binary_op(y, a, b);
    launch();
    return it.output();
}
static Tensor attention(const Tensor& q, const Tensor&, const Tensor&, const optional<Tensor>&, double, bool,
                        optional<double>, bool) {
    launch();
    return q.dim() == 4 ? like(q, {q.size(0), q.size(2), q.size(1), q.size(3)}).transpose(1, 2) : like(q, q.sizes());
}
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
    plug_in(m);
    m.impl("arange.start", [](const Scalar& a, const Scalar& b, OPTIONS) {
        launch();
        return make({b.toLong() - a.toLong()}, t.value_or(kLong));
    });
    m.impl("copy_", [](Tensor& y, const Tensor& x, bool in_background) -> Tensor& {
        TORCH_CHECK(y.is_cuda() || in_background, "a download");
        if (x.is_cuda() != y.is_cuda()) forbid_in_capture();
        if (x.is_cuda() && y.is_cuda())
            TensorIteratorConfig()
                .add_output(y)
                .add_const_input(x)
                .resize_outputs(false)
                .check_all_same_dtype(false)
                .build();
        launch();
        return y;
    });
    m.impl("zero_", [](Tensor& y) -> Tensor& {
        launch();
        return y;
    });
    for (auto name : {"silu", "exp", "cos", "sin"}) m.impl(name, TORCH_FN(unary));
    for (auto name : {"mul.Tensor", "div.Tensor"}) m.impl(name, TORCH_FN(binary));
    m.impl("gelu", [](const Tensor& x, std::string_view) { return unary(x); });
    m.impl("add.Tensor", [](const Tensor& a, const Tensor& b, const Scalar&) { return binary(a, b); });
    m.impl("add_.Tensor", [](Tensor& a, const Tensor& b, const Scalar&) -> Tensor& {
        TensorIterator::borrowing_binary_op(a, a, b);
        launch();
        return a;
    });
    m.impl("mul.out", [](const Tensor&, const Tensor&, Tensor& y) -> Tensor& {
        launch();
        return y;
    });
    m.impl("fill_.Scalar", [](Tensor& y, const Scalar&) -> Tensor& {
        launch();
        return y;
    });
    m.impl("_softmax", [](const Tensor& x, int64_t, bool) {
        launch();
        return like(x.contiguous(), x.sizes());
    });
    m.impl("mm", [](const Tensor& a, const Tensor& b) {
        launch();
        return like(a, {a.size(0), b.size(1)});
    });
    m.impl("bmm", [](const Tensor& a, const Tensor& b) {
        launch();
        return like(a, {a.size(0), a.size(1), b.size(2)});
    });
    m.impl("addmm", [](const Tensor&, const Tensor& a, const Tensor& b, const Scalar&, const Scalar&) {
        TORCH_CHECK(a.dtype() == b.dtype(), "mixed dtypes");
        launch();
        return like(a, {a.size(0), b.size(1)});
    });
    m.impl("scaled_dot_product_attention", TORCH_FN(attention));
    m.impl("convolution", [](const Tensor& x, const Tensor& w, const optional<Tensor>& bias, Ints stride, Ints pad,
                             Ints, bool, Ints, int64_t) {
        TORCH_CHECK(x.dtype() == w.dtype(), "mixed dtypes");
        auto format = std::max(x.suggest_memory_format(), w.suggest_memory_format());
        bool last = format != MemoryFormat::Contiguous;
        x.contiguous(format), w.contiguous(format);
        std::vector<int64_t> size{x.size(0), w.size(0)};
        for (int d = 2; d < x.dim(); d++) size.push_back((x.size(d) + 2 * pad[d - 2] - w.size(d)) / stride[d - 2] + 1);
        Tensor y = make(size, x.scalar_type(), format);
        launch(last || w.size(-1) == 1
                   ? 1
                   : 4);  // assumed: cuDNN transposes NCHW input, weight and output for its tensor cores
        if (bias && bias->defined()) launch();
        return y;
    });
    m.impl("native_group_norm", [](const Tensor& x, const optional<Tensor>&, const optional<Tensor>&, int64_t n,
                                   int64_t c, int64_t, int64_t g, double) {
        like(x, {n, c}), like(x, {n, c}), launch(3);  // moments, fused parameters, elementwise
        return std::make_tuple(like(x, x.sizes()), like(x, {n, g}), like(x, {n, g}));
    });
    m.impl("native_layer_norm", [](const Tensor& x, Ints, const optional<Tensor>&, const optional<Tensor>&, double) {
        launch();
        return std::make_tuple(like(x.contiguous(), x.sizes()), like(x, {x.size(0), x.size(1), 1}),
                               like(x, {x.size(0), x.size(1), 1}));
    });
    m.impl("upsample_nearest2d", [](const Tensor& x, Ints s, optional<double>, optional<double>) {
        launch();
        return make({x.size(0), x.size(1), s[0], s[1]}, x.scalar_type(), x.suggest_memory_format());
    });
    m.impl("cat", [](const ITensorListRef& list, int64_t dim) {
        const Tensor &a = list.front(), &b = list.materialize().back();
        auto size = a.sizes().vec();
        dim = (dim + a.dim()) % a.dim(), size[dim] = 0;
        for (const Tensor& part : list) size[dim] += part.size(dim);
        bool same = a.suggest_memory_format() == b.suggest_memory_format();
        launch(same && a.dtype() == b.dtype() ? 1 : 2);
        return make(size, promoteTypes(a.scalar_type(), b.scalar_type()),
                    same ? a.suggest_memory_format() : MemoryFormat::Contiguous);
    });
}
#define NOTHING(name) \
    int name() { return 0; }
#define HANDLE(name)      \
    int name(long* out) { \
        *out = 1;         \
        return 0;         \
    }
extern "C" {
// For streams.py. All work is over at once, a graph is one launch, and its pool takes no memory.
long mark() { return 0; }
long has_reached() { return 1; }
long end_graph() { return 1; }
long replay_graph() { return ++launches; }
long idle_blocks() { return 0; }
long empty_pool() { return 0; }
NOTHING(finish) NOTHING(wait_for) NOTHING(begin_graph) NOTHING(destroy_graph)

NOTHING(cuInit)
NOTHING(cuDeviceGetPCIBusId)
NOTHING(cuGetErrorName) NOTHING(cuDeviceGet) NOTHING(cuDriverGetVersion) NOTHING(cuCtxPushCurrent_v2)
    NOTHING(cuCtxPopCurrent_v2) HANDLE(cuDevicePrimaryCtxRetain) HANDLE(cuCtxGetCurrent) HANDLE(cuModuleLoadData)
        HANDLE(cuModuleGetFunction) int cuLaunchKernel() {
    launch();
    return 0;
}
}
