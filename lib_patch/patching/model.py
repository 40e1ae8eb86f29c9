"""apply() and remove()."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from ..cpu import packs
from ..ops import backends, checks
from . import adapters, blocks, classes, graphs, layers, norm, undo
from .channels_last import keep_channels_last, pays_for
from .response_norm import FastLocalResponseNorm

_OPTIONS = "_fastnorm_options"


@dataclass(frozen=True)
class Report:
    """The state that `apply` left a model in."""

    norms: int
    """Group norms and local response norms on FastNorm's operations."""
    fused_blocks: int
    """Residual blocks that fuse their norms, on every call where that is safe."""
    channels_last: bool
    packed_layers: int = 0
    """Convolution and linear layers that pack their weight when they first run, if that pays."""
    fused: tuple[str, ...] = ()
    """Each layer that takes in what follows it, where that is safe, as "body.conv1 + LeakyReLU"."""


class Options(NamedTuple):
    backend: str = "auto"
    channels_last: bool = False
    fuse: bool = False
    pack: bool = False
    on_cpu: bool = False


def apply(
    model: nn.Module,
    *,
    backend: str = "auto",
    channels_last: bool | None = None,
    fuse: bool = True,
    pack: bool | None = None,
) -> Report:
    """Put the model's norms, and on the CPU its convolution and linear layers, on FastNorm's kernels, in place.

    `backend` is as in `ops.group_norm`. `channels_last` converts the convolutions; None decides by
    the model's device. `fuse` joins norm, SiLU and the time-embedding add in ldm's and sgm's residual
    blocks, and on the CPU a layer and the add or activation after it. `pack` keeps a rearranged copy
    of the weights, on the CPU only; None means that it does there.

    Applying twice equals applying once, and new options replace the old. It also has every pack checked
    against its weight. If patching fails, the model is left stock and the error is raised.
    """
    _check_model(model)
    checks.choice("backend", backend, backends.BACKENDS)
    checks.choice("channels_last", channels_last, (None, True, False))
    checks.choice("fuse", fuse, (True, False))
    checks.choice("pack", pack, (None, True, False))
    if channels_last is None:
        channels_last = pays_for(model)
    on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    patch(model, Options(backend, channels_last, fuse, on_cpu and pack is not False, on_cpu))

    named = dict(model.named_modules())
    return Report(
        norms=count_norms(model),
        fused_blocks=sum(isinstance(module, tuple(blocks.MIXINS.values())) for module in named.values()),
        channels_last=channels_last,
        packed_layers=0 if pack is False else sum(map(layers.is_ours, named.values())),
        fused=tuple(
            f"{name}.{fusion}".lstrip(".")
            for name, module in named.items()
            for fusion in (*blocks.fusions(module), *graphs.fusions(module))
        ),
    )


def patch(model: nn.Module, options: Options) -> None:
    """`apply`, for a caller that knows better where the model will run."""
    try:
        outdated = [module for module in model.modules() if vars(module).get(_OPTIONS) != options]
        for module in outdated:
            undo.restore(module)
        for module in outdated:
            _patch(module, options)
        packs.distrust()
        if adapters.are_for(model):
            adapters.hold(model)
    except BaseException:
        remove(model)
        raise


def remove(model: nn.Module) -> None:
    """Undo `apply`, so that the model gives stock bits again. A stock model is left as it is."""
    _check_model(model)
    for module in model.modules():
        undo.restore(module)
    adapters.release(model)


def count_norms(model: nn.Module) -> int:
    return sum(isinstance(module, norm.CLGroupNorm | FastLocalResponseNorm) for module in model.modules())


def _patch(module: nn.Module, options: Options) -> None:
    name = classes.library_name(type(module))
    if isinstance(module, norm.GroupNorm):
        norm.patch(module, options.backend)
    elif type(module) is nn.LocalResponseNorm:
        classes.swap(module, FastLocalResponseNorm)
    elif options.fuse and name in blocks.MIXINS:
        classes.swap(module, blocks.MIXINS[name])
    else:
        if options.channels_last:
            keep_channels_last(module)
        if options.on_cpu and layers.takes(module):
            layers.patch(module, options.pack)
        elif options.on_cpu and options.fuse:
            graphs.patch(module)
    if undo.is_patched(module):
        undo.set_attribute(module, _OPTIONS, options)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
