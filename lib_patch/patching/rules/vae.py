"""Hand a VAE's encoder and decoder to the runner. They are recognised by their structure, whatever their code is."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import Conv2d, Conv3d, GroupNorm

from ... import runner
from ...ops.channels_last import pays_on
from ...runtime import torch_compat
from .. import edits, filters, known
from . import channels_last, layers


class Rule(edits.Override):
    """Also updates the bound copies of `forward` that Accelerate and Tiled VAE keep on the module and call."""

    def make(self, module: nn.Module) -> None:
        before = module.__class__.forward
        super().make(module)
        _rebind(module, before)

    def undo(self, module: nn.Module) -> None:
        before = module.__class__.forward
        super().undo(module)
        _rebind(module, before)


def _rebind(module: nn.Module, before: object) -> None:
    """Point the module's bound copies of the forward `before` at its class's present forward."""
    for name in _names_of(module, before):
        vars(module)[name] = MethodType(module.__class__.forward, module)


def _names_of(module: nn.Module, function: object) -> list[str]:
    """Return the names of the module's attributes that hold the function, bound to the module."""
    methods = ((name, value) for name, value in vars(module).items() if type(value) is MethodType)
    return [name for name, method in methods if method.__self__ is module and method.__func__ is function]


def is_part(module: nn.Module, kind: str) -> bool:
    """Return whether the module is a picture VAE's part of that kind, which is "Encoder" or "Decoder"."""
    if not any(kind in cls.__name__ for cls in type(module).__mro__):
        return False
    if any(known.family_of(cls, "vae_parts") for cls in type(module).__mro__):
        return True
    has = {cls for layer in module.modules() for cls in (Conv2d, Conv3d, GroupNorm) if isinstance(layer, cls)}
    return has == {Conv2d, GroupNorm} and hasattr(module, "conv_in") and hasattr(module, "conv_out")


def rule_for(module: nn.Module) -> Rule | None:
    return next((rule for kind, rule in _BY_KIND.items() if is_part(module, kind)), None)


def is_reached(module: nn.Module) -> bool:
    """Return whether a call of the module can come to the runner. Another forward may still not pass it on."""
    is_on = hasattr(type(module), edits.STOCK) and any(rule.is_on(module) for rule in RULES)
    return is_on and ("forward" not in vars(module) or bool(_names_of(module, type(module).forward)))


def blocks_in(part: nn.Module) -> dict[str, Any]:
    """Return the part's residual blocks by name. The runner fuses them whatever their class is."""
    return {name: block for name, block in part.named_modules() if hasattr(block, "norm2") and hasattr(block, "conv2")}


def _fusions(part: nn.Module) -> list[str]:
    """List the fusions in the part's blocks, except in those that have a rule of their own to list them."""
    others = {name: block for name, block in blocks_in(part).items() if edits.STATE not in vars(block)}
    return [f"{name}.conv2 + add" for name, block in others.items() if layers.has_engine(block.conv2)]


@contextlib.contextmanager
def _prepared(patched: nn.Module, part: nn.Module, is_encoder: bool, during: FrameType) -> Iterator[runner.Options]:
    """Yield the runner's options for a call of `patched`, which is `part` itself or the VAE around it.

    The layers' own hooks are idle while a model is recorded, so this lends the channels-last filters in their place.
    """
    chosen, state = vars(patched)[edits.STATE].options, runner.state_of(part)
    modules = edits.modules_of(part) if patched is part else []
    is_converted = bool(modules and chosen.channels_last and channels_last.is_new_to(part))
    try:
        for conv in filter(channels_last.is_spatial, modules) if is_converted else ():
            channels_last.borrow(conv, during)
        yield runner.Options(
            backend="naive" if chosen.backend == "naive" else "auto",
            low_memory=chosen.low_memory,
            channels_last=is_converted if modules else pays_on(*_place_of(part)),
            wide_attention=is_encoder,
            packers={
                id(filters.peek(m)): m for m in modules if edits.STATE in vars(m) and vars(m)[edits.STATE].options.pack
            },
            progress=state.progress or runner.state_of(patched).progress,
            make_room=state.make_room,
        )
    finally:
        for module in modules:
            filters.give_back(module)


def _place_of(part: nn.Module) -> tuple[torch.device, torch.dtype]:
    weight = next(filters.peek(layer) for layer in part.modules() if isinstance(layer, Conv2d | Conv3d))
    return weight.device, torch_compat.autocast_on(weight.device) or weight.dtype


def _rule(kind: str) -> Rule:
    def applies(module: nn.Module, options: edits.Options) -> bool:
        return options.fuse and rule_for(module) is _BY_KIND[kind]

    def run(part: nn.Module, stock: Callable[..., object], *args: object, **kwargs: object) -> Any:
        call = functools.partial(stock, part, *args, **kwargs)
        return runner.run_vae(part, call, functools.partial(_prepared, part, part, kind == "Encoder", sys._getframe(1)))

    return Rule(
        f"VAE {kind.lower()}", applies=applies, method="forward", run=run, is_known=lambda _: True, fusions=_fusions
    )


_BY_KIND = {kind: _rule(kind) for kind in ("Decoder", "Encoder")}
DECODER, ENCODER = RULES = tuple(_BY_KIND.values())


class _WholeVae(edits.Subclass):
    """Records around a whole encode or decode, so that a cache of frames that nobody reads is never computed."""

    def parts(self, stock: type) -> tuple[tuple[type, ...], dict[str, Any]]:
        return (stock,), {name: _recorded(stock, name) for name in _methods_of(stock)}


def _methods_of(cls: type) -> tuple[str, ...]:
    """Return the names of a VAE's two methods. Public ones that have private twins may move the model first."""
    choices = ("_encode", "_decode"), ("encode", "decode")
    return next((names for names in choices if all(inspect.isfunction(getattr(cls, n, None)) for n in names)), ())


def _is_another_vae(module: nn.Module, options: edits.Options) -> bool:
    """Return whether this is a convolutional VAE whose parts have no rule. Its first call shows whether it gains."""
    parts = [part for name in ("encoder", "decoder") if (part := torch_compat.children(module).get(name)) is not None]
    if not options.fuse or len(parts) < 2 or not _methods_of(edits.stock_class(module)):
        return False
    convolves = (any(isinstance(layer, Conv2d | Conv3d) for layer in part.modules()) for part in parts)
    return all(convolves) and not any(map(rule_for, parts))


def _recorded(stock: type, name: str) -> Any:
    @functools.wraps(getattr(stock, name))
    def method(self: Any, *args: object, **kwargs: object) -> Any:
        forward = functools.partial(getattr(stock, name), self, *args, **kwargs)
        is_encoder = "encode" in name
        part = self.encoder if is_encoder else self.decoder
        prepare = functools.partial(_prepared, self, part, is_encoder, sys._getframe(1))
        return runner.run_vae(part, forward, prepare) if WHOLE_VAE.is_on(self) else forward()

    return method


WHOLE_VAE = _WholeVae("video VAE", applies=_is_another_vae)
