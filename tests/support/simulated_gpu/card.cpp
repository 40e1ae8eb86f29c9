// A "cuda" device whose memory is the host's. Each CUDA kernel of torch's is replaced by `launch`, and ends in
// `on_the_host`, which shows the call's tensors to the CPU's kernel, and labels the results as the card's.
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <malloc.h>

#include <set>

extern "C" {
std::atomic<long> convolutions, group_norms;
}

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

// The choice among a card's attention kernels must not switch off the CPU's.
struct AnyAttention {
    bool is_needed, flash = globalContext().userEnabledFlashSDP(), math = globalContext().userEnabledMathSDP();
    AnyAttention(bool is_needed) : is_needed(is_needed) { enable(true, true); }
    ~AnyAttention() { enable(flash, math); }
    void enable(bool with_flash, bool with_math) {
        if (is_needed) globalContext().setSDPUseFlash(with_flash), globalContext().setSDPUseMath(with_math);
    }
};

static void on_the_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    at::AutoDispatchBelowADInplaceOrView below;
    auto& schema = op.schema();
    const std::string& name = schema.name();
    bool is_copy = name == "aten::copy_", sums = SUMS.count(name) && !schema.is_mutable();
    bool takes_host_tensors = is_copy || name.find("index") != std::string::npos;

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

    {
        AnyAttention any(name == "aten::scaled_dot_product_attention");
        op.callBoxed(stack);
    }
    twins.catch_up();
    auto result = [&](const Tensor& y) { return twins.on_card(dtype ? y.to(*dtype) : y); };
    for (size_t i = first; i < stack->size(); i++) stack->at(i) = is_copy ? target : map_tensors(stack->at(i), result);
}

static void count(const std::string& name) {
    convolutions += name == "aten::convolution", group_norms += name == "aten::native_group_norm";
}

// Queued work knows a tensor by its address, and does not keep it alive.
static Tensor by_address(const Tensor& x, Work& work) {
    if (!x.is_cuda()) return is_capturing() ? x.clone() : x;
    if (BlockPtr block = block_at(x.storage().data())) work.blocks.push_back(block);
    return view_like(Storage({}, x.storage().nbytes(), DataPtr(x.storage().mutable_data(), CARD), memory, false), x);
}

static std::vector<Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
    std::vector<Tensor> found;
    for (auto& value : values) map_tensors(value, [&](const Tensor& x) { return found.emplace_back(x); });
    return found;
}

// The call's results, poisoned, with its arguments left as they were. Only a trial run can tell their shapes.
static torch::jit::Stack blank_results(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
    auto& schema = op.schema();
    if (schema.name().ends_with("_")) return torch::jit::Stack(schema.returns().size(), arguments[0]);
    torch::jit::Stack results = arguments;
    std::vector<Tensor> outs, stand_ins;
    {
        Scratch scratch;
        auto stand_in = [&](const Tensor& out) {
            outs.push_back(out);
            return stand_ins.emplace_back(make(out.sizes(), out.scalar_type()).zero_());
        };
        for (size_t i = 0; i < results.size(); i++)
            if (auto alias = schema.arguments()[i].alias_info(); alias && alias->isWrite())
                results[i] = map_tensors(results[i], stand_in);
        on_the_host(op, &results);
    }
    auto blank = [&](const Tensor& y) {
        for (size_t i = 0; i < outs.size(); i++)
            if (stand_ins[i].is_same(y)) return outs[i].sizes() == y.sizes() ? outs[i] : outs[i].resize_(y.sizes());
        size_t bytes = y.storage().nbytes();
        return view_like(Storage({}, bytes, memory->allocate(bytes), memory, true), y);
    };
    for (auto& result : results) result = map_tensors(result, blank);
    return results;
}

static void put_off(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    size_t size = op.schema().arguments().size();
    torch::jit::Stack arguments = torch::jit::pop(*stack, size), results = blank_results(op, arguments);
    stack->insert(stack->end(), results.begin(), results.end());
    Work work;
    for (auto* values : {&arguments, &results})
        for (auto& value : *values) value = map_tensors(value, [&](const Tensor& x) { return by_address(x, work); });
    work.run = [op, arguments, places = tensors_in(results)] {
        Scratch scratch;
        c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
        torch::jit::Stack computed = arguments;
        count(op.schema().name()), on_the_host(op, &computed);
        for (size_t i = 0; auto& y : tensors_in(computed))
            if (auto& place = places[i++].storage(); place.data() != y.storage().data())
                memcpy(place.mutable_data(), y.storage().data(), place.nbytes());
    };
    submit(stream, std::move(work));
}

// Whether the host needs the call's result, or copies to or from the card and waits for that.
static bool makes_the_host_wait(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
    static const std::set<std::string> SIZED_BY_VALUES = {"aten::nonzero", "aten::masked_select", "aten::_unique2"};
    if (schema.name() == "aten::copy_" && arguments[0].toTensor().device() != arguments[1].toTensor().device())
        return is_capturing() || !arguments[2].toBool();
    for (auto& result : schema.returns())
        if (result.type()->str().find("Tensor") == std::string::npos) return true;
    for (auto& x : tensors_in(arguments))
        if (!x.is_cuda() && x.dim() && schema.name() != "aten::copy_") return true;
    return SIZED_BY_VALUES.count(schema.name());
}

static bool only_makes_a_view(const c10::FunctionSchema& schema) {
    auto alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    return (alias && !alias->isWrite()) || schema.name() == "aten::resize_";
}

static void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    auto& schema = op.schema();
    auto arguments = torch::jit::last(*stack, schema.arguments().size());
    if (schema.name() == "aten::record_stream") {
        if (BlockPtr block = block_at(arguments[0].toTensor().storage().data())) block->is_on_many_streams = true;
        return torch::jit::drop(*stack, 2);
    }
    TORCH_CHECK(!generator_is_captured || is_capturing() || !schema.argumentIndexWithName("generator"),
                "Offset increment outside graph capture encountered unexpectedly.");
    if (is_put_off() && !only_makes_a_view(schema)) {
        TORCH_CHECK(!is_capturing() || !is_broken, "CUDA error: operation failed due to a previous error during capture");
        if (!makes_the_host_wait(schema, arguments)) return put_off(op, stack);
        forbid_in_capture(), run_until(stream, mark(stream));
    }
    count(schema.name()), on_the_host(op, stack);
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
            m.impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<launch>());
    }
}
