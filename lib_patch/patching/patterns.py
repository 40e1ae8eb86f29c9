"""What may follow a convolution or linear layer in the same call: an add or subtract, then an activation."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..cpu.layer_call import Activation, Epilogue
from . import classes, forwards, layers

# The name is torch's function's too, whose arguments are the class's. Then oneDNN's name, and its scalars.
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
    """The order of an add decides its result's layout."""
    return other + y


JOINS: dict[Any, str] = {
    **dict.fromkeys((operator.add, operator.iadd, add_to), "add"),
    **dict.fromkeys((operator.sub, operator.isub), "sub"),
}


def can_follow(layer: type, joins: bool, activation: type | None) -> bool:
    if not issubclass(layer, layers.TYPES) or (activation is not None and activation not in ACTIVATIONS):
        return False
    if issubclass(layer, nn.Conv2d):
        return not joins or activation in (None, nn.ReLU)
    return not joins or (issubclass(layer, nn.Linear) and activation is None)


def run(layer: nn.Module, x: Tensor, join: Any = None, other: Any = None, activation: Any = None) -> Tensor:
    """`activation(join(layer(x), other))`, in one call where that is safe."""
    epilogue = _epilogue(join, other, activation) if layers.is_ours(layer) else None
    y, finished = (layer(x), False) if epilogue is None else layers.run_fused(layer, x, epilogue)
    if finished:
        return y
    y = y if join is None else join(y, other)
    return y if activation is None else activation(y)


def _epilogue(join: Any, other: Any, activation: Any) -> Epilogue | None:
    if join is not None and not isinstance(other, Tensor):
        return None
    if activation is None:
        return Epilogue(JOINS.get(join), other)
    if not (classes.has_own_method(type(activation), "forward") and forwards.is_unwatched(activation)):
        return None
    _, name, scalars = ACTIVATIONS[type(activation)]
    return Epilogue(
        JOINS.get(join), other, Activation(name, scalars(activation), getattr(activation, "approximate", ""))
    )
