"""An *epilogue* follows a convolution or linear layer in the same kernel: an add or subtract, then an activation."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops.convolution.call import Activation, Epilogue
from ...runtime import torch_compat
from .. import edits, known
from . import layers

Join = Callable[..., Tensor]
"""A function that adds or subtracts a layer's result and another tensor."""

# Each class has the name of torch's function with the same arguments, oneDNN's name, and a getter of oneDNN's scalars.
ACTIVATIONS: dict[type, tuple[str, str, Callable[[Any], tuple[float, ...]]]] = {
    nn.ReLU: ("relu", "relu", lambda _: ()),
    nn.ReLU6: ("relu6", "hardtanh", lambda module: (module.min_val, module.max_val)),
    nn.LeakyReLU: ("leaky_relu", "leaky_relu", lambda module: (module.negative_slope,)),
    nn.Hardtanh: ("hardtanh", "hardtanh", lambda module: (module.min_val, module.max_val)),
    nn.Sigmoid: ("sigmoid", "sigmoid", lambda _: ()),
    nn.Tanh: ("tanh", "tanh", lambda _: ()),
    nn.Hardswish: ("hardswish", "hardswish", lambda _: ()),
    nn.Hardsigmoid: ("hardsigmoid", "hardsigmoid", lambda _: ()),
    nn.GELU: ("gelu", "gelu", lambda _: ()),
    nn.SiLU: ("silu", "swish", lambda _: ()),
}


def add_to(y: Tensor, other: Tensor) -> Tensor:
    """Add with the operands swapped, because their order decides the result's layout."""
    return other + y


JOINS: dict[Any, str] = {
    **dict.fromkeys((operator.add, operator.iadd, add_to), "add"),
    **dict.fromkeys((operator.sub, operator.isub), "sub"),
}


def can_follow(layer: nn.Module, joins: bool, activation: type | None) -> bool:
    """Return whether the layer's engine can take in an add or subtract, if `joins`, and then the activation."""
    if not layers.has_engine(layer) or (activation is not None and activation not in ACTIVATIONS):
        return False
    if isinstance(layer, layers.Conv2d):
        return not joins or activation in (None, nn.ReLU)
    return not joins or (isinstance(layer, layers.Linear) and activation is None)


def is_torchs(activation: type) -> bool:
    """Return whether the activation's forward, and the functions that spell it, are still torch's own."""
    names = ACTIVATIONS[activation][:2]
    return known.has_torchs_forward(activation) and all(
        known.is_torchs(vars(home)[name], name) for home in (functional, torch) for name in names if name in vars(home)
    )


def run(
    layer: nn.Module,
    x: Tensor,
    join: Join | None = None,
    other: Tensor | None = None,
    activation: nn.Module | None = None,
) -> Tensor:
    """Return `activation(join(layer(x), other))`, from one kernel where that is safe."""
    epilogue = _epilogue(join, other, activation) if edits.may_fuse(x) else None
    y, finished = (layer(x), False) if epilogue is None else layers.run(layer, x, epilogue)
    if finished:
        return y
    y = y if join is None else join(y, other)
    return y if activation is None else activation(y)


def _epilogue(join: Join | None, other: Tensor | None, activation: nn.Module | None) -> Epilogue | None:
    if join is not None and type(other) is not Tensor:
        return None
    if activation is None:
        return Epilogue(JOINS.get(join), other)
    cls = type(activation)
    if not (cls in ACTIVATIONS and torch_compat.is_unwatched(activation) and is_torchs(cls)):
        return None
    _, name, scalars = ACTIVATIONS[cls]
    return Epilogue(
        JOINS.get(join), other, Activation(name, scalars(activation), vars(activation).get("approximate", ""))
    )
