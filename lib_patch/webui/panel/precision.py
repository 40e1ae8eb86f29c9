"""Race float32 against half precision on a CPU, for a user whose flags keep the model in float32.

A second copy of the model might not fit in memory. So the race is on the three kinds of layer that take nearly all of
a step, with the sizes and the shares that they have in Stable Diffusion.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from ...measure import peak, timing
from ...ops.attention import ATTENTION
from ...ops.convolution import engines
from ...ops.convolution.call import Call, Epilogue
from ...ops.widening import widened
from .comparison import ROUNDS, Entry, difference

TITLE, FULL, HALF = "Sample layers, by precision", "Float32, as now", "Half mode"
_CHANNELS, _HEADS, _SIDE = 640, 8, 32
_TURN_SECONDS = 0.3


@torch.no_grad()
def race() -> list[Entry]:
    """Return the entries of FULL and HALF."""
    cpu = torch.device("cpu")
    draw = functools.partial(
        torch.randn, generator=torch.Generator(cpu).manual_seed(0), device=cpu, dtype=torch.float32
    )
    shapes = (_CHANNELS, _CHANNELS, 3, 3), (6 * _CHANNELS, _CHANNELS)
    picture = draw((2, _SIDE, _SIDE, _CHANNELS)).movedim(3, 1)
    tensors = picture, *(draw(shape) / math.sqrt(math.prod(shape[1:])) for shape in shapes)
    calls = {
        name: functools.partial(_layers, *(tensor.to(dtype) for tensor in tensors))
        for name, dtype in ((FULL, torch.float32), (HALF, torch.float16))
    }
    outputs = {name: call().float() for name, call in calls.items()}
    samples = timing.sample(calls, ROUNDS, cpu, _TURN_SECONDS)
    return [
        Entry(name, samples[name], peak.on_device(call, cpu), difference(outputs[name], outputs[FULL]))
        for name, call in calls.items()
    ]


def _layers(picture: Tensor, filters: Tensor, weight: Tensor) -> Tensor:
    """Run a convolution, a linear layer and attention."""
    tokens = _run(Call("conv2d", picture, filters, None, (1, 1), (1, 1), (1, 1))).flatten(2).mT
    parts = _run(Call("linear", tokens, weight, None)).unflatten(2, (-1, _HEADS, _CHANNELS // _HEADS))
    return ATTENTION.run("auto", parts.permute(2, 0, 3, 1, 4)[:3].unbind())


def _run(call: Call) -> Tensor:
    if (y := engines.run(call, Epilogue(), None)) is not None:
        return y
    geometry = () if call.kind == "linear" else (call.stride, call.padding)
    return widened(getattr(functional, call.kind), call.x, call.weight, None, *geometry)
