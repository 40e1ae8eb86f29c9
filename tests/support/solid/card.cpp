// A "cuda" device whose memory is the host's. Each CUDA kernel of torch's is replaced by one function, `on_the_host`,
// which shows the call's tensors to the CPU's kernel as CPU tensors, and labels the results as the card's.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include <malloc.h>

#include <atomic>
#include <set>

extern "C" {
std::atomic<long> used, peak, cap, convolutions, group_norms;
}

// Host memory that counts as the card's for as long as it lives.
struct Charge {
    DataPtr host;
    long bytes;
    ~Charge() { used -= bytes; }
};

static void require_room(long bytes) {
    TORCH_CHECK_WITH(OutOfMemoryError, !bytes || used + bytes <= cap, "CUDA out of memory. Tried to allocate ", bytes,
                     " bytes.");
}

static DataPtr charge(DataPtr host, long bytes) {
    require_room(bytes);
    peak = std::max<long>(peak, used += bytes);
    void* start = host.get();
    return DataPtr(start, new Charge{std::move(host), bytes}, [](void* p) { delete (Charge*)p; }, CARD);
}

struct Solid : c10::Allocator {
    DataPtr allocate(size_t n) override {
        require_room(n);
        return charge(c10::GetCPUAllocator()->allocate(n), n);
    }
    void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} solid;
c10::Allocator* const memory = &solid;

static void shape_like(const Tensor& y, const Tensor& x) {
    y.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
}

static Tensor view_like(Storage storage, const Tensor& x) {
    DispatchKeySet keys = storage.device().is_cuda() ? KEYS : DispatchKeySet(DispatchKey::CPU);
    Tensor y = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, x.dtype());
    shape_like(y, x);
    y._set_neg(x.is_neg()), y._set_conj(x.is_conj());
    return y;
}

// The host's tensor goes on pointing at the memory, which now belongs to the card.
static DataPtr take_memory(const Tensor& host) {
    const Storage& storage = host.storage();
    return charge(storage.set_data_ptr(DataPtr(storage.mutable_data(), kCPU)), storage.nbytes());
}

// A call's tensors on the card, each with its twin on the host.
class Twins {
    struct Pair {
        Tensor card, host;
    };
    std::vector<Pair> pairs;

   public:
    Tensor on_host(const Tensor& card) {
        for (auto& pair : pairs)
            if (pair.card.is_alias_of(card)) return pairs.emplace_back(Pair{card, view_like(pair.host.storage(), card)}).host;
        DataPtr borrowed(card.storage().mutable_data(), kCPU);
        Storage storage({}, card.storage().nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true);
        return pairs.emplace_back(Pair{card, view_like(storage, card)}).host;
    }
    Tensor on_card(const Tensor& host) {
        for (auto& pair : pairs)
            if (pair.host.is_same(host)) return pair.card;
        for (auto& pair : pairs)
            if (pair.host.is_alias_of(host)) return view_like(pair.card.storage(), host);
        Storage storage({}, host.storage().nbytes(), take_memory(host), memory, true);
        return pairs.emplace_back(Pair{view_like(storage, host), host}).card;
    }
    // The kernel may have resized an `out` argument.
    void catch_up() {
        for (auto& [card, host] : pairs) {
            if (card.storage().data() != host.storage().data()) {
                card.storage().set_data_ptr(take_memory(host));
                card.storage().set_nbytes(host.storage().nbytes());
            }
            if (card.sizes() != host.sizes() || card.strides() != host.strides()) shape_like(card, host);
        }
    }
};

static c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
    if (!value.isList()) return value;
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
    return list;
}

// On a card these refuse mixed dtypes, sum in float32 and round once.
static const std::set<std::string> SUMS = {
    "aten::convolution",       "aten::mm",
    "aten::addmm",             "aten::bmm",
    "aten::baddbmm",           "aten::scaled_dot_product_attention",
    "aten::native_group_norm", "aten::native_layer_norm",
};

static void on_the_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    at::AutoDispatchBelowADInplaceOrView below;
    auto& schema = op.schema();
    const std::string& name = schema.name();
    bool is_copy = name == "aten::copy_", sums = SUMS.count(name) && !schema.is_mutable();
    bool takes_host_tensors = is_copy || name.find("index") != std::string::npos;
    convolutions += name == "aten::convolution", group_norms += name == "aten::native_group_norm";

    Twins twins;
    optional<ScalarType> dtype;
    auto argument = [&](const Tensor& x) {
        TORCH_CHECK(x.is_cuda() || takes_host_tensors || !x.dim(),
                    "Expected all tensors to be on the same device, but found cuda:0 and cpu in ", name);
        Tensor host = x.is_cuda() ? twins.on_host(x) : x;
        if (!sums || !x.is_floating_point()) return host;
        TORCH_CHECK(x.element_size() > 1, name, " is not implemented for ", x.scalar_type());
        TORCH_CHECK(!dtype || dtype == x.scalar_type(), name, " mixes ", *dtype, " and ", x.scalar_type());
        dtype = x.scalar_type();
        return host.to(promoteTypes(*dtype, kFloat));
    };
    size_t first = stack->size() - schema.arguments().size();
    c10::IValue target = stack->at(first);
    for (size_t i = first; i < stack->size(); i++)
        stack->at(i) = stack->at(i).isDevice() ? Device(kCPU) : map_tensors(stack->at(i), argument);
    if (name == "aten::_softmax" && stack->at(first + 2).toBool())  // from half to float, which only a card has
        stack->at(first) = stack->at(first).toTensor().to(kFloat), stack->at(first + 2) = false;
    if (name == "aten::native_group_norm")  // a card's takes and gives NCHW alone
        stack->at(first) = stack->at(first).toTensor().contiguous();

    op.callBoxed(stack);
    twins.catch_up();
    auto result = [&](const Tensor& y) { return twins.on_card(dtype ? y.to(*dtype) : y); };
    for (size_t i = first; i < stack->size(); i++) stack->at(i) = is_copy ? target : map_tensors(stack->at(i), result);
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
    plug_in(m);
    mallopt(M_ARENA_MAX, 1), mallopt(M_MMAP_MAX, 0), mallopt(M_TRIM_THRESHOLD, 1 << 30);  // against page faults
    c10::SetAllocator(kCUDA, memory, 255);
    const std::set<std::string> need_no_card = {"aten::empty", "aten::empty_strided",  "aten::as_strided",
                                                "aten::view",  "aten::_reshape_alias", "aten::set_"};
    auto& dispatcher = c10::Dispatcher::singleton();
    for (auto& op : dispatcher.getAllOpNames()) {
        bool has_kernel = dispatcher.findOp(op)->hasKernelForDispatchKey(DispatchKey::CUDA);
        bool computes = has_kernel || SUMS.count(op.name) || op.name == "aten::copy_";
        if (computes && op.name.starts_with("aten::") && !need_no_card.count(op.name))
            m.impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<on_the_host>());
    }
}
