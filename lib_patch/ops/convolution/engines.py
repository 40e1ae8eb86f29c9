"""Pick the engine for a convolution or linear call: one of our two kernels, oneDNN, or none."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...runtime import notices, shortage, torch_compat
from ...runtime.cpu import identity, instructions
from . import linear, onednn, packs, winograd
from .call import Activation, Call, Epilogue


def needs_widening(dtype: torch.dtype) -> bool:
    """Return whether torch's products in this dtype should run in float32.

    Without fp16 arithmetic, its fp16 products take hundreds of times as long.
    """
    return dtype == torch.float16 and not (onednn.is_on() and onednn.has_fp16_arithmetic())


def half_is_faster() -> bool:
    """Return whether our kernels take fp16 on this CPU, and multiply it faster than float32."""
    can_run = needs_widening(torch.float16) and winograd.KERNEL.prepare(torch.device("cpu"), torch.float16) is None
    return can_run and instructions.integers_pay()


def run(call: Call, epilogue: Epilogue, owner: object | None) -> Tensor | None:
    """Return the result with its epilogue, or None if no engine takes the call or torch's own is as good.

    `owner` is the layer that may keep a pack, which is its weight in oneDNN's order. No tensor may need gradients,
    because a pack silently gives wrong gradients.
    """
    owner = owner if packs.have_room() else None
    try:
        with torch_compat.without_function_modes():  # an attention module's would see each of our many small calls
            return _run(call, epilogue, owner)
    except (RuntimeError, MemoryError) as error:
        if owner is None or not shortage.has_run_out(error):
            raise
    packs.give_way()
    return None


def _run(call: Call, epilogue: Epilogue, owner: object | None) -> Tensor | None:
    x, weight, shape = call.x, call.weight, call.output_shape()
    if (
        shape is None
        or not (x.dtype == torch.float32 or needs_widening(x.dtype))
        or not all(_is_like(x, tensor) for tensor in (x, *call.beside, weight, call.bias) if tensor is not None)
        or not (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
        or not (onednn.is_on() and _works(call.kind))
    ):
        return None
    channels_last = call.kind != "linear" and (_is_channels_last(x) or _is_channels_last(weight))  # as torch decides
    if not channels_last and weight.shape[2:] == (1, 1):  # too little work to repay two changes of layout
        return None
    other = epilogue.other
    matches = other is None or (_is_like(x, other) and other.shape == shape and _is_dense(other, channels_last))
    if not matches:
        return None
    if winograd.suits(call, epilogue):
        if (y := winograd.run(call, epilogue)) is None:
            return None
    elif call.doubled or call.beside:
        return None
    elif linear.suits(call, epilogue):
        y = linear.run(call, epilogue)
        if any(call.padding) and not _is_finite(min(y, weight, key=Tensor.numel)):
            return None  # an infinite weight may have met the padding, which torch may skip
    elif epilogue.gates or not onednn.can_finish(call, epilogue):
        return None
    elif owner is not None and onednn.packing_pays(call):
        packed = packs.get(owner, weight, onednn.purpose(call), functools.partial(onednn.pack, call))
        y = onednn.run(call, packed, epilogue)
    elif epilogue.join is not None or epilogue.activation != Activation() or _beats_torchs_product(call):
        y = onednn.run(call, None, epilogue)
    else:
        return None
    return y.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def _is_finite(y: Tensor) -> bool:
    return bool(y.sum(dtype=torch.float32).isfinite())


def _beats_torchs_product(call: Call) -> bool:
    """Return whether oneDNN is faster with nothing fused.

    Torch's products are MKL's, which on AMD's CPUs take up to 1.7 times as long.
    """
    return call.kind == "linear" and identity.is_amd()


def _is_like(x: Tensor, tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_neg())
    return is_plain and tensor.is_cpu and tensor.dtype == x.dtype


def _is_channels_last(tensor: Tensor) -> bool:
    return torch_compat.suggest_memory_format(tensor) == torch.channels_last


def _is_dense(tensor: Tensor, channels_last: bool) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


@functools.cache
def _works(kind: str) -> bool:
    """Return whether oneDNN's private operators for this kind of layer agree with torch's public function."""
    numbers = torch.arange(36, dtype=torch.float32, device="cpu").cos()
    x = weight = numbers.view(6, 6) if kind == "linear" else numbers.view(2, 2, 3, 3)
    geometry: Any = () if kind == "linear" else ((1, 1), (1, 1), (1, 1), 1, (0, 0))
    call = Call(kind, x, weight, None, *geometry)
    expected = getattr(torch.nn.functional, kind)(x, weight, None, *geometry[:2])
    trials = [(Epilogue(activation=Activation("relu")), expected.relu()), (Epilogue("add", expected), 2 * expected)]
    try:
        for epilogue, result in trials:
            if onednn.can_finish(call, epilogue):
                y = onednn.run(call, onednn.pack(call) if onednn.packing_pays(call) else None, epilogue)
                if not torch.allclose(y, result, atol=1e-4):
                    raise notices.Explained("it gives a wrong result")
    except Exception as error:
        notices.post(kind, f"oneDNN cannot run {kind} ({notices.one_line(error)}); using torch's own.")
        return False
    return True
