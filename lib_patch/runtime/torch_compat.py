"""Wrap every private name of torch's that FastNorm uses, so that a new torch can break only this file."""

import contextlib
import functools
import operator
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = ["TorchDispatchMode", "suggest_memory_format", "tree_flatten", "tree_map_only", "tree_unflatten"]

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
"""Torch's version, such as (2, 11).

The WebUIs may replace `torch.__version__` with a plain string, which would sort before "2.4".
"""
NATIVE_LIBRARY = torch._C.__file__
# Torch's own, whatever others have put in their public places.
LINEAR, PAD = torch._C._nn.linear, torch._C._nn.pad
ATTENTION = torch._C._nn.scaled_dot_product_attention
NEAREST: Callable[..., Tensor] = torch._C._nn.upsample_nearest2d
SILU = torch._C._nn.silu
CONV2D, GROUP_NORM = torch._C._VariableFunctions.conv2d, torch._C._VariableFunctions.group_norm
_CONVOLUTIONS = vars(nn.modules.conv)
PARAMETERS, BUFFERS = "_parameters", "_buffers"

children: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
version: Callable[[Tensor], int] = operator.attrgetter("_version")
padding_sizes: Callable[[nn.Module], list[int]] = operator.attrgetter("_reversed_padding_repeated_twice")
without_autocast = torch._C._DisableAutocast
"""A context that turns autocast off, at a tenth of the cost of `torch.autocast`."""
without_function_modes = torch._C.DisableTorchFunction
function_mode: Callable[[], Any] = torch.overrides._get_current_function_mode
are_plain = frozenset({Tensor, nn.Parameter}).issuperset
share_memory: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
onednn_is_enabled = torch._C._get_mkldnn_enabled


def _is_under_dynamo() -> bool:
    """Return whether `torch.compile` is at work, for a torch before 2.3.

    There a compiled model's hook that adds nothing to the graph runs as usual, but its callees are compiled.
    """
    if torch._utils.is_compiling():
        return True
    set_callback: Any = torch._C._dynamo.eval_frame.set_eval_frame
    set_callback(callback := set_callback(None))
    return callback is not None


is_compiling = getattr(torch.compiler, "is_compiling", _is_under_dynamo)


class _Thread(threading.local):
    in_recorder = False


_thread = _Thread()


@contextlib.contextmanager
def set_in_recorder(is_on: bool) -> Iterator[None]:
    """Mark this thread as inside or outside FastNorm's recorder.

    The recorder must see torch's own calls, as a compiler would, so the rules launch no raw kernel while it runs.
    """
    before, _thread.in_recorder = _thread.in_recorder, is_on
    try:
        yield
    finally:
        _thread.in_recorder = before


def in_recorder() -> bool:
    """Return whether FastNorm's recorder is following this thread's calls."""
    return _thread.in_recorder


def is_tracing() -> bool:
    """Return whether a compiler, tracer or transform is following torch's operations, and would miss a raw kernel."""
    return (
        is_compiling()
        or _thread.in_recorder
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


cpu_is_autocasting: Callable[[], bool] = (
    torch.is_autocast_cpu_enabled if RELEASE < (2, 4) else functools.partial(torch.is_autocast_enabled, "cpu")
)

_card_autocast_dtype: Callable[[], torch.dtype] = (
    torch.get_autocast_gpu_dtype if RELEASE < (2, 4) else functools.partial(torch.get_autocast_dtype, "cuda")
)


def autocast_dtype() -> torch.dtype | None:
    """Return the dtype to which autocast rounds a card's products, or None if autocast is off."""
    return _card_autocast_dtype() if torch.is_autocast_enabled() else None


def autocast_on(device: torch.device) -> torch.dtype | None:
    """Return the dtype to which autocast rounds this device's products, or None if autocast is off."""
    if not torch._C._is_any_autocast_enabled():
        return None
    if RELEASE < (2, 4):
        on_cpu = torch.get_autocast_cpu_dtype() if cpu_is_autocasting() else None
        return {"cpu": on_cpu, "cuda": autocast_dtype()}.get(device.type)
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


_NATIVE = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_HOMES = ("torch.nn.functional", "torch.functional", "torch._tensor")
_NAMESPACES = [
    (nn.functional, dict(vars(nn.functional))),
    (torch, dict(vars(torch))),
    (Tensor, {**vars(Tensor.__mro__[1]), **vars(Tensor)}),
]


def is_own(function: object) -> bool:
    """Return whether a function that torch has reported to a mode or a subclass is torch's."""
    return (
        function.__globals__.get("__name__") in _HOMES if type(function) is FunctionType else type(function) in _NATIVE
    )


def own_function(function: Any) -> Any:
    """Return torch's original function for one that was reported to a mode.

    Torch reports whatever now bears the function's name. If that is someone's wrapper, the wrapper is running already,
    and must not run again.
    """
    if type(function) is not FunctionType or is_own(function):
        return function
    found = (own for owner, names in _NAMESPACES for name, own in names.items() if vars(owner).get(name) is function)
    return next(found, function)


HOOK_KEY = "fastnorm"
"""The key of our hooks in a module's tables.

A handle's number could clash with another hook's once the module is unpickled.
"""
HOOK_TABLES = {
    "before": "_forward_pre_hooks",
    "with keywords": "_forward_pre_hooks_with_kwargs",
    "after": "_forward_hooks",
    "always": "_forward_hooks_always_called",
    "state_dict": "_state_dict_pre_hooks",
}
IDLE_TABLES = frozenset(
    name for name in vars(nn.Module()) if "backward" in name or "state_dict" in name or name.endswith("buffers_set")
) | {HOOK_TABLES["with keywords"], HOOK_TABLES["always"], "_forward_hooks_with_kwargs"}
"""A module's tables that a call without gradients does not read, or that change only with its tables of hooks."""
MOVE = "_apply"
"""The method through which a module's tensors are moved or cast."""
OLD_HOOK_TABLES = ("_forward_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks")


def global_hooks() -> Sequence[Callable[..., object]]:
    before, after = torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks
    return [*before.values(), *after.values()] if before or after else ()


def is_unwatched(*modules: nn.Module) -> bool:
    """Return whether calling these modules without gradients would run only their own forwards and our hooks."""
    for module in modules:
        own = module.__dict__
        before, after = own["_forward_pre_hooks"], own["_forward_hooks"]
        if (before or after) and len(before) + len(after) > (HOOK_KEY in before) + (HOOK_KEY in after):
            return False
        if "forward" in own or "_compiled_call_impl" in own:
            return False
    return True


def own_tensors(layer: Any) -> list[Tensor]:
    """Return the layer's parameters and buffers. This does not count as a look at a converted filter."""
    return [x for table in (layer._parameters, layer._buffers) for x in dict.values(table) if x is not None]


def set_parameters(layer: nn.Module, table: dict[str, Any]) -> None:
    vars(layer)["_parameters"] = table


def weight_and_bias(layer: Any, _: object = None) -> tuple[Any, Any]:
    """Return the layer's weight and bias. Parameters are read without the slow `Module.__getattr__`."""
    own = layer._parameters
    return own["weight"] if "weight" in own else layer.weight, own["bias"] if "bias" in own else layer.bias  # noqa: SIM401


def lacks(layer: nn.Module, *names: str) -> bool:
    """Return whether a layer has no value of its own by these names. `getattr` would cost an exception for each."""
    own = layer.__dict__
    for name in names:
        if own.get(name) is not None or name in own["_parameters"] or name in own["_buffers"]:
            return False
    return True


def is_compiled(module: nn.Module) -> bool:
    """Return whether the module was compiled by TorchScript, or by `torch.compile` in either of its forms."""
    own = module.__dict__
    return isinstance(module, torch.jit.ScriptModule) or "_compiled_call_impl" in own or "_orig_mod" in own["_modules"]


def hooks_of(layer: nn.Module) -> list[Any]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


def convolves_as_torch_does(conv: Any) -> bool:
    """Return whether everything that a convolution's forward calls is torch's own.

    A layer may hold torch's method as an attribute of its own.
    """
    method = conv._conv_forward
    is_torchs = getattr(method, "__globals__", None) is _CONVOLUTIONS and method.__self__ is conv
    return is_torchs and nn.functional.conv2d is CONV2D


def matcher(*tensors: Tensor) -> Callable[..., bool]:
    """Return a function that says whether other tensors have the types, shapes, strides, dtypes and devices of these.

    The compiler's guards take a fifth of Python's time. They also say no under another autocast or inference mode.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class EditsWhatItLoads(nn.Module):
    """A module whose `edit_entries` sees a state dict before the module loads it."""

    def edit_entries(self, entries: dict[str, Any], prefix: str) -> None:
        raise NotImplementedError

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Edit through a hook, because A1111's wrapper on this method puts the real entries in only as it goes."""
        with self._register_load_state_dict_pre_hook(lambda entries, prefix, *_: self.edit_entries(entries, prefix)):
            super()._load_from_state_dict(*args, **kwargs)


def shares_memory(tensor: Tensor) -> bool:
    """Return whether anything else holds this tensor's storage.

    A torch 2.1 built without CUDA cannot tell, and gets True.
    """
    return not hasattr(torch._C, "_storage_Use_Count") or _users(tensor) > _users(torch.empty(1, device="cpu"))


def _users(tensor: Tensor) -> int:
    """Count the holders of a tensor's storage.

    Since torch 2.2 a storage has one Python object, which torch counts once however many hold it.
    """
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage) + weakref.getweakrefcount(storage)


def memory_of(tensor: Tensor) -> int:
    """Return the same number for all tensors that share a storage, while that lives."""
    return tensor.untyped_storage()._cdata


def stream_reader(card: int) -> Callable[[], int]:
    """Return a function that gives the handle of torch's current stream. The public way builds an object each time."""
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return functools.partial(raw, card)
    return lambda: torch.cuda.current_stream(card).cuda_stream


def has_modes() -> bool:
    """Return whether a `TorchFunctionMode` or a `TorchDispatchMode` is following this thread's calls."""
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


def _setting_getters() -> Iterator[Callable[[], object]]:
    native = vars(torch._C)
    precision = native.get("_get_fp32_precision_getter")  # since it came, the flags for TF32 may raise
    for name, getter in native.items():
        is_setting = re.fullmatch(r"_get_(\w+_sdp_(enabled|allow\w+)|cublas_allow\w+|blas_preferred_backend)", name)
        is_setting = is_setting or re.fullmatch(r"_get_cudnn_(enabled|benchmark|deterministic|allow_tf32)", name)
        if is_setting and not (precision and name.endswith("tf32")):
            yield getter
    if precision:
        yield from (functools.partial(precision, "cuda", operation) for operation in ("matmul", "conv"))
    if order := native.get("_get_sdp_priority_order"):
        yield lambda: tuple(order())
    yield from (torch.are_deterministic_algorithms_enabled, torch.get_default_dtype, torch.is_inference_mode_enabled)
    yield from (torch.is_autocast_enabled, _card_autocast_dtype)


_SETTINGS = tuple(_setting_getters())


def numerical_settings() -> tuple[object, ...]:
    """Return all of torch's own state by which it chooses a card's kernels and dtypes."""
    return (*[getter() for getter in _SETTINGS],)


def compiler_has_graphs() -> bool:
    """Return whether `torch.compile` has made CUDA graphs.

    It frees every stream's cuBLAS workspace when it makes one.
    """
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    containers = getattr(getattr(trees, "local", None), "tree_manager_containers", {})
    return any(container.tree_manager for container in containers.values())


def stop_allocating_to(card: int, pool: tuple[int, int]) -> None:
    """Undo what the start of a capture on the current stream has told torch's allocator."""
    native = vars(torch._C)
    stop = native.get("_cuda_endAllocateToPool") or native["_cuda_endAllocateCurrentStreamToPool"]
    stop(*((card,) if RELEASE < (2, 3) else (card, pool)))


def has_idle_memory(pool: tuple[int, int]) -> bool:
    """Return whether torch keeps an empty segment for that pool of graphs. CUDA's own allocator keeps none."""
    segments = torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else []
    return any(tuple(each["segment_pool_id"]) == pool and not each["active_size"] for each in segments)


def release_pool(card: int, pool: tuple[int, int]) -> None:
    torch._C._cuda_releasePool(card, pool)


ONEDNN_OPERATORS = {  # made for torch's compiler: for each kind of layer, the one that packs and the one that runs
    "linear": ("_reorder_linear_weight", "_linear_pointwise"),
    "conv2d": ("_reorder_convolution_weight", "_convolution_pointwise"),
    "conv_transpose2d": ("_reorder_convolution_transpose_weight", "_convolution_transpose_pointwise"),
}


def attention_with_sums(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return nVIDIA's memory-efficient attention, and for each query the logarithm of its softmax's sum."""
    y, sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True, scale=scale)
    return y, sums[:, :, : q.shape[2], None]  # it pads them to a multiple of 32


def onednn_has_fp16() -> bool:
    probe = getattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", None)  # torch 2.1 has neither it nor the kernels
    return bool(probe and probe())


def freezing() -> Any:
    """Return a context in which torch.compile takes the weights for constants."""
    from torch._inductor import config

    return config.patch(freezing=True)


def drop_storage(x: Tensor, message: str) -> Tensor:
    """Leave a tensor its dtype and its device, and have any use of its values raise an error with that message."""
    torch._C._set_storage_access_error_msg(x, message)
    return x


class _CountsCalls(torch.overrides.TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function: object, types: object, args: object = (), kwargs: object = None) -> Any:
        self.calls += 1


def _has_plain_placeholders() -> bool:
    """Return whether a plain tensor without storage is safe to hand out.

    On torch 2.1 a view of one crashes the process, and a mode is not told when a plain tensor is indexed by one number.
    Its Windows build cannot drop a storage at all.
    """
    if not hasattr(torch._C, "_set_storage_access_error_msg"):
        return False
    x = torch.empty(1, device="cpu")
    with _CountsCalls() as mode:
        x[0]
    with contextlib.suppress(RuntimeError):
        drop_storage(x, "").untyped_storage()
        return False
    return mode.calls > 0


HAS_PLAIN_PLACEHOLDERS = _has_plain_placeholders()
without_dispatch_modes = torch._C._DisableTorchDispatch
function_modes: Callable[[], int] = torch._C._len_torch_function_stack
norms_of: Callable[..., Any] = torch._foreach_norm


def restore_modes(depth: int, was_in_recorder: bool) -> None:
    """Take off the function modes that were entered after `function_modes()` gave that depth."""
    _thread.in_recorder = was_in_recorder
    while function_modes() > depth:
        torch._C._pop_torch_function_stack()


def attention_choices() -> tuple[bool, ...]:
    """Return which of torch's attention kernels the user allows now."""
    kinds = ("flash", "mem_efficient", "math", "cudnn")
    return tuple(getattr(torch._C, f"_get_{kind}_sdp_enabled", bool)() for kind in kinds)
