"""Run ComfyUI's VAEs on FastNorm's runner, which decodes and encodes in little memory.

A VAE from the FastNorm node is marked: it is a shallow copy with one more attribute, so to every other node it is
unchanged. Wrappers on the methods of ComfyUI's class look for that attribute. They hand the model's own method to the
runner for the length of one call, so that ComfyUI's code still loads, batches, tiles and converts.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from comfy import model_management
from comfy.sd import VAE
from torch import Tensor, nn

from .. import runner
from ..ops import channels_last
from ..runtime import torch_compat
from ..runtime.undo import UndoLog
from . import host
from .lines import Line

_MARK = "fastnorm"


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The options with which a VAE runs, and the line on which it reports."""

    show: Line
    low_memory: bool | None = None
    """True runs the VAE in strips, False runs it whole, and None takes strips when memory is short."""


def marked(vae: object, choice: Choice) -> object:
    """Return a copy of the VAE that runs on FastNorm. Both share one model."""
    if not isinstance(vae, VAE):
        choice.show("This VAE is not of ComfyUI's own class, so it is passed on as it is.")
        return vae
    choice.show("")
    _serve_marked_vaes()
    ours = copy.copy(vae)
    setattr(ours, _MARK, choice)
    return ours


def wrap_methods(log: UndoLog, default: Choice | None) -> None:
    """Until the log is undone, marked VAEs run on FastNorm. With a `default`, all others do too."""
    for verb in ("decode", "encode"):
        log.wrap(VAE, verb, functools.partial(_run, default, verb, False))
        log.wrap(VAE, f"{verb}_tiled", functools.partial(_run, default, verb, True))


@functools.cache
def _serve_marked_vaes() -> None:
    """Wrap the methods of ComfyUI's class for good, as ComfyUI's cache may keep a marked VAE for as long as it runs."""
    wrap_methods(log := UndoLog(), None)
    if hasattr(VAE, "clone"):  # which copies only the attributes that it knows
        log.wrap(VAE, "clone", _clone)


def _clone(original: Callable[..., VAE], vae: VAE, *args: object, **kwargs: object) -> VAE:
    clone = original(vae, *args, **kwargs)
    if _MARK in vars(vae):
        setattr(clone, _MARK, getattr(vae, _MARK))
    return clone


def _run(
    default: Choice | None,
    verb: str,
    is_tiled: bool,
    original: Callable[..., Tensor],
    vae: VAE,
    /,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """Stand in for `original`, the VAE's method that does the `verb`, which is "decode" or "encode"."""
    choice, model = vars(vae).get(_MARK, default), vae.first_stage_model
    call = functools.partial(original, vae, *args, **kwargs)
    if choice is None or not isinstance(model, nn.Module) or isinstance(vars(model).get(verb), _Job):
        return call()  # a job is there if both the node and the switch have wrapped this method
    x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
    if x is None or x.dim() < 4 or vae.latent_dim < 2 or vae.output_channels == 2:  # sound has two channels
        reason = "it is not for pictures or video"
    elif verb in vars(model) or torch_compat.is_compiled(model):
        reason = f"another node has replaced or compiled its {verb}"
    else:
        return _Job(vae, verb, choice, x, is_tiled=is_tiled).run(call)
    choice.show(f"Last {verb}: not by FastNorm, as {reason}")
    return call()


class _Job:
    """One decode or encode, in which ComfyUI may call the model many times: for each part of a batch, or each tile.

    Until the job ends, it stands in for the model's `decode` or `encode` method.
    """

    def __init__(self, vae: VAE, verb: str, choice: Choice, x: Tensor, *, is_tiled: bool) -> None:
        self._vae, self._verb, self._choice, self._input = vae, verb, choice, x
        self._model = vae.first_stage_model
        self._method, self._usual_memory = getattr(self._model, verb), getattr(vae, f"memory_used_{verb}")
        part = getattr(self._model, f"{verb}r", None)
        self._part = part if isinstance(part, nn.Module) else self._model
        self._tiles = "in ComfyUI's tiles" if is_tiled else None
        self._runs: list[runner.Run] = []
        self._progress, self._done = host.Progress(), 0.0

    def run(self, call: Callable[[], Tensor]) -> Tensor:
        """Return `call()`, which is ComfyUI's own decode or encode, and show how it went."""
        log, vae, verb = UndoLog(), self._vae, self._verb
        try:
            log.replace(self._model, verb, self)
            log.replace(vae, f"memory_used_{verb}", self._estimate)
            for name in dir(vae):
                if f"{verb}_tiled_" in name:
                    log.wrap(vae, name, self._in_tiles)
            with self._choice.show.noting_errors(f"Last {verb}"):
                y = call()
        finally:
            log.undo()
        self._choice.show(f"Last {verb}: {self._size(y if verb == 'decode' else self._input)}, {self._way()}")
        return y

    def __call__(self, x: Tensor, *args: object, **kwargs: Any) -> Any:
        channels = self._input.shape[1 if self._verb == "decode" else -1]
        share = x.numel() / x.shape[1] / max(1, self._input.numel() / channels)
        call = functools.partial(self._method, x, *args, **kwargs)
        if self._is_faster_as_it_is(x):
            y = call()
            self._runs.append(runner.Run(why_not="this small VAE is faster as it is, and the card has room for it"))
        else:
            options = self._options(x, share, kwargs.get("output_buffer"))
            y = runner.run_vae(self._part, call, lambda: contextlib.nullcontext(options))
            self._runs.append(runner.last_run(self._part) or runner.Run())
        self._advance(share, 1)
        self._done += share
        return y

    def _is_faster_as_it_is(self, x: Tensor) -> bool:
        """Return whether the model is TAEHV, on a card that has the memory which ComfyUI expects it to need.

        TAEHV makes thousands of light calls. Recording them takes the processor far longer than launching them.
        """
        vae = self._vae
        if type(self._model).__name__ != "TAEHV" or vae.device.type == "cpu" or self._choice.low_memory:
            return False
        return self._usual_memory(x.shape, x.dtype) <= vae.patcher.get_free_memory(vae.device)

    def _options(self, x: Tensor, share: float, output: Tensor | None) -> runner.Options:
        return runner.Options(
            low_memory=self._choice.low_memory,
            channels_last=channels_last.pays_on(self._vae.device, x.dtype),
            wide_attention=self._verb == "encode",
            output=output,
            progress=functools.partial(self._advance, share),
            make_room=functools.partial(self._make_room, x),
            reclaimable=functools.partial(host.reclaimable, self._vae.patcher),
            # ComfyUI may serve any other weight from memory that it takes back unseen, after the layer's call.
            lasting=frozenset(map(torch_compat.memory_of, filter(_is_plain, self._model.parameters()))),
        )

    def _advance(self, share: float, done: float) -> None:
        """Move the progress bar. Tiles keep ComfyUI's own bar, as only ComfyUI knows how far they overlap."""
        self._progress(0 if self._tiles else min(1, self._done + share * done))

    def _estimate(self, shape: tuple[int, ...], dtype: torch.dtype) -> float:
        """Return the bytes that the job needs. ComfyUI frees that much, and passes as many samples at once as fit.

        Stock's code could not take that many samples, so a batch gets FastNorm's estimate only once the runner has
        taken this model.
        """
        usual, last = self._usual_memory(shape, dtype), runner.last_run(self._part)
        if shape[0] > 1 and (last is None or last.why_not):
            return usual
        return runner.estimate(self._part, shape, self._vae.device, dtype, usual)

    def _make_room(self, x: Tensor, needed: float) -> None:
        """Unload other models, but no more of them than ComfyUI would have unloaded without FastNorm."""
        needed = min(needed, self._usual_memory(x.shape, x.dtype))
        model_management.load_models_gpu([self._vae.patcher], needed, force_full_load=self._vae.disable_offload)

    def _in_tiles(self, original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        self._tiles = self._tiles or "in ComfyUI's tiles, as memory ran out"
        return original(*args, **kwargs)

    def _size(self, pictures: Tensor) -> str:
        *counts, height, width, _ = pictures.shape
        is_video = self._vae.latent_dim == 3 and not self._vae.not_video
        count = f"{math.prod(counts)} {'frames' if is_video else 'pictures'} of " if math.prod(counts) != 1 else ""
        return f"{count}{width} x {height}"

    def _way(self) -> str:
        """Return words for how the job ran, for the node's line."""
        reasons = (run.why_not for run in self._runs if run.why_not)
        if reason := next(reasons, None if self._runs else "ComfyUI did not call the model in the usual way"):
            return ", ".join(filter(None, [self._tiles, f"not by FastNorm, as {reason}"]))
        run = max(self._runs, key=lambda each: each.bytes)
        way = self._tiles or (f"in {run.strips} strips" if run.strips > 1 else "whole")
        parked = f" on the card, with {run.parked / 1e6:.0f} MB parked in RAM" if run.parked else ""
        return f"{way}, {run.dtype}{' without overflow' * run.scaled}, in about {run.bytes / 1e6:.0f} MB{parked}"


def _is_plain(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and type(parameter.data) is Tensor
