"""apply() and remove()."""

from dataclasses import dataclass

from torch import nn

from ..ops import backends, checks
from . import adapters, blocks, classes, norm, undo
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


def apply(
    model: nn.Module,
    *,
    backend: str = "auto",
    channels_last: bool | None = None,
    fuse: bool = True,
    pack: bool | None = None,
) -> Report:
    """Put the model's norms on FastNorm's kernels, in place.

    `backend` is as in `ops.group_norm`. `channels_last` converts the convolutions; None decides by
    the model's device. `fuse` joins norm, SiLU and the time-embedding add in ldm's and sgm's residual
    blocks. `pack` allows packed weights, which no backend has at present.

    Applying twice equals applying once, and new options replace the old. If patching fails, the
    model is left stock and the error is raised.
    """
    _check_model(model)
    checks.choice("backend", backend, backends.BACKENDS)
    checks.choice("channels_last", channels_last, (None, True, False))
    checks.choice("fuse", fuse, (True, False))
    checks.choice("pack", pack, (None, True, False))
    if channels_last is None:
        channels_last = pays_for(model)

    options = (backend, channels_last, fuse)
    try:
        outdated = [module for module in model.modules() if vars(module).get(_OPTIONS) != options]
        for module in outdated:
            undo.restore(module)
        for module in outdated:
            _patch(module, *options)
        if adapters.are_for(model):
            adapters.hold(model)
    except BaseException:
        remove(model)
        raise
    fused_blocks = sum(isinstance(module, tuple(blocks.MIXINS.values())) for module in model.modules())
    return Report(count_norms(model), fused_blocks, channels_last)


def remove(model: nn.Module) -> None:
    """Undo `apply`, so that the model gives stock bits again. A stock model is left as it is."""
    _check_model(model)
    for module in model.modules():
        undo.restore(module)
    adapters.release(model)


def count_norms(model: nn.Module) -> int:
    return sum(isinstance(module, norm.CLGroupNorm | FastLocalResponseNorm) for module in model.modules())


def _patch(module: nn.Module, backend: str, channels_last: bool, fuse: bool) -> None:
    name = classes.library_name(type(module))
    if isinstance(module, nn.GroupNorm):
        norm.patch(module, backend)
    elif type(module) is nn.LocalResponseNorm:
        classes.swap(module, FastLocalResponseNorm)
    elif fuse and name in blocks.MIXINS:
        classes.swap(module, blocks.MIXINS[name])
    elif channels_last:
        keep_channels_last(module)
    if undo.is_patched(module):
        undo.set_attribute(module, _OPTIONS, (backend, channels_last, fuse))


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
