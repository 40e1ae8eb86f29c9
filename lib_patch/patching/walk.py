"""`apply` and `remove` are one walk over a model, which brings each module to the rules that apply to it."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx, nn
from torch.nn import Conv2d

from .. import runner
from ..adapters import stylegan
from ..ops import checks
from ..ops.convolution import packs
from ..ops.dispatch import BACKENDS
from . import edits, filters, pickles, registry, report
from .edits import known_parts
from .report import Report
from .rules import BLOCKS, NORMS, layers, untiled, vae
from .rules.channels_last import is_new_to, pays_for
from .state import Options, PatchState

_lock = threading.RLock()


def apply(
    model: object,
    *,
    backend: str = "auto",
    channels_last: bool | None = None,
    fuse: bool = True,
    pack: bool | None = None,
    low_memory: bool | None = None,
    progress: Callable[[float], object] | None = None,
    replay: bool | None = None,
) -> Report:
    """Put the model's norms, and on the CPU its convolution and linear layers, on FastNorm's kernels, in place.

    Of a diffusers pipeline, it patches the UNet, the VAE and the ControlNet.

    `backend` is as in `ops.group_norm`. `channels_last` converts the convolutions; None converts those of
    models that are known to suit it, on devices where it pays. `fuse` rewrites the blocks that FastNorm
    knows, and on the CPU joins a layer and the add or activation after it. `pack` keeps a rearranged copy
    of the weights, on the CPU only; None means that it does there, for layers that are large enough.
    `low_memory` runs a VAE or an upscaler in row strips, with the same result; None does so for a VAE when memory
    is short. `progress` is told the share of each such run that is done, and may raise an error to stop it.
    `replay` replays a UNet's steps on an NVIDIA card from CUDA graphs, with the same bits; None does so where the card
    is seen waiting for Python and has memory to spare.

    Applying twice equals applying once, and new options replace the old.
    If patching fails, the model is left stock and the error is raised.
    """
    model = _as_module(model)
    checks.choice("backend", backend, BACKENDS)
    checks.choice("channels_last", channels_last, (None, True, False))
    checks.choice("fuse", fuse, (True, False))
    checks.choice("pack", pack, (None, True, False))
    checks.choice("low_memory", low_memory, (None, True, False))
    checks.choice("replay", replay, (None, True, False))
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress must be a function or None, not {type(progress).__name__}")
    with _lock:
        parts = [part for part in known_parts(model) if pays_for(part)] if channels_last is None else []
        on_cpu = all(parameter.is_cpu for parameter in model.parameters())
        options = Options(
            backend=backend,
            channels_last=bool(channels_last),
            fuse=fuse,
            pack=on_cpu and pack is not False,
            on_cpu=on_cpu,
            any_size=bool(channels_last or pack),
            low_memory=low_memory,
            replay=replay,
            cudnn_attention=True,
        )
        patch(model, options, parts)
        _report_to(progress, model)
        named, rows = dict(model.named_modules()), report.coverage(model)
        report.tell(rows)
        fused = (
            f"{name}.{fusion}".lstrip(".")
            for name, module in named.items()
            for rule in registry.RULES.values()
            if rule.is_on(module)
            for fusion in rule.fusions(module)
        )
        return Report(
            norms=count_norms(model),
            fused_blocks=_count_blocks(model),
            channels_last=bool(channels_last or parts),
            packed_layers=0 if pack is False else sum(map(layers.has_engine, named.values())),
            fused=tuple(fused),
            rules=tuple(rows),
        )


def patch(model: nn.Module, options: Options, channels_last_parts: Iterable[nn.Module] = ()) -> None:
    """Do what `apply` does, with options from a caller that knows better where the model will run."""
    special: dict[int, Options] = {}
    changes: Any
    for parts, changes in (
        (known_parts(model), {"any_size": True}),
        ((module for module in model.modules() if isinstance(module, fx.GraphModule)), {"any_size": True}),
        (channels_last_parts, {"channels_last": True}),
        (filter(is_new_to, known_parts(model)), {"guarded": True}),
        (filter(layers.is_fused_by_torch, model.modules()), {"on_cpu": False}),
    ):
        change = functools.cache(functools.partial(dataclasses.replace, **changes))  # most modules share their options
        special |= {id(m): change(special.get(id(m), options)) for part in parts for m in part.modules()}
    with _lock:
        try:
            for module in reversed(list(model.modules())):  # a rule may ask what its module's children got
                bring(module, special.get(id(module), options))
            packs.try_again()
            if stylegan.are_for(model):
                stylegan.hold(model)
        except BaseException:
            remove(model)
            raise


def remove(model: object) -> None:
    """Undo `apply`, so that the model gives stock bits again. A stock model is left as it is."""
    model = _as_module(model)
    with _lock:
        _report_to(None, model)
        for module in model.modules():
            bring(module, None)
        stylegan.release(model)


def _report_to(progress: Callable[[float], object] | None, model: nn.Module) -> None:
    """Have each VAE and upscaler in the model report its progress to that function."""
    for module in model.modules():
        if any(rule.is_on(module) for rule in (*vae.RULES, vae.WHOLE_VAE, untiled.RULE)):
            runner.state_of(module).progress = progress


def bring(module: nn.Module, options: Options | None) -> None:
    """Bring one module to the rules that apply under the options, or to none."""
    if not pickles.OLD_KEYS.isdisjoint(vars(module)):
        pickles.migrations().upgrade(module)
    state = vars(module).get(edits.STATE)
    before = [*map(pickles.rule_named, state.rules if state else ())]
    wanted = [] if options is None else [rule for rule in registry.RULES.values() if rule.applies(module, options)]
    for rule in reversed(before):
        if rule not in wanted:
            rule.undo(module)
    if options is None or not wanted:
        vars(module).pop(edits.STATE, None)
        edits.restore_class(module)  # which someone who subclassed it may have put back after our `remove`
        return
    vars(module)[edits.STATE] = PatchState(options=options, rules=tuple(rule.name for rule in wanted))
    for rule in wanted:
        rule.make(module)


def fingerprint(model: nn.Module) -> int:
    """Return a hash of all that `patch` looks at: the modules, their classes' code, and the convolutions' dtypes."""
    modules = edits.modules_of(model)
    classes = [*map(type, modules)]
    methods = {
        getattr(base, name, None) for cls in set(classes) for base in cls.__mro__ for name in ("forward", "_forward")
    }
    dtypes = {getattr(filters.peek(module), "dtype", None) for module in modules if isinstance(module, Conv2d)}
    is_patched = [edits.STATE in module.__dict__ for module in modules]
    return hash((*map(id, modules), *classes, *is_patched, frozenset(methods), frozenset(dtypes)))


def count_norms(model: nn.Module) -> int:
    return sum(edits.BUILT in vars(m) or any(rule.is_on(m) for rule in NORMS) for m in model.modules())


def _count_blocks(model: nn.Module) -> int:
    parts = [part for part in model.modules() if any(rule.is_on(part) for rule in vae.RULES)]
    recorded = {block for part in parts for block in vae.blocks_in(part).values()}
    return len(recorded.union(block for block in model.modules() if any(rule.is_on(block) for rule in BLOCKS)))


def _as_module(model: object) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    parts = {
        name: part
        for name in ("unet", "vae", "controlnet")
        if isinstance(part := getattr(model, name, None), nn.Module)
    }
    if not parts:
        raise TypeError(f"model must be a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}")
    return nn.ModuleDict(parts)
