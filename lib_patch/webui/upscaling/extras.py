"""Follow an upscale in the Extras tab, which can also end a generation, through its cache, its bar and its infotext."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import gradio as gr
from modules import shared
from PIL import Image

from ..protocols import ListedUpscaler, Postprocessed, Scaler
from ..settings import Settings
from .context import SEAMLESS, Context, Contexts, Upscale, labels
from .textures import Texture, exact_size

_MOST_RUNS = 3  # of one model by the host, which repeats a model until the picture is large enough
_BAR_STEPS = 100


class _StoppedError(Exception):
    """An upscale was stopped. Raising this keeps the host from caching the plain resize that it would make."""


class _Outcome(NamedTuple):
    """How a picture in the host's cache was made."""

    upscales: list[Upscale]
    size: tuple[int, int]
    """The size before any crop."""
    tiles: bool


@dataclass(kw_only=True)
class _Step(Context):
    """One call of Extras' upscaling."""

    is_in_a_generation: bool
    has_exact_size: bool = True
    widths: tuple[int, int] = (0, 0)
    """The width of the input, and the width at which the host stops repeating a model."""
    latest_result: Image.Image | None = None

    def is_stopped(self) -> bool:
        return super().is_stopped() or (shared.state.skipped and not self.is_in_a_generation)

    def show_progress(self, done: float, *, width: int, scale: int) -> None:
        """Move the progress bar, on which each run of the model counts by its pixels."""
        if self.is_in_a_generation:
            return super().show_progress(done, width=width, scale=scale)
        first, wanted = self.widths
        runs = {width} | {each for n in range(_MOST_RUNS) if (each := first * scale**n) < wanted}
        pixels = done * width**2 + sum(each**2 for each in runs if each < width)
        shared.state.sampling_step = int(_BAR_STEPS * pixels / sum(each**2 for each in runs))

    def add(self, upscale: Upscale, result: Image.Image) -> Image.Image:
        self.latest_result = super().add(upscale, result)
        return self.latest_result

    def run(self, scaler: Scaler, image: Image.Image, scale: float, *args: object) -> Image.Image:
        """Call the host's upscaler. A texture gets its exact size, or the host would frame it in black to fit."""
        size = exact_size(image, scale)
        self.widths = image.width, size[0] // 8 * 8
        with contextlib.nullcontext() if self.is_in_a_generation else _bar_for_one_picture():
            result = scaler.upscale(image, scale, *args)
        if isinstance(result, Texture) and result.size != size and not self.is_stopped():
            sharpest = self.latest_result or max(image, result, key=lambda each: each.width)
            return sharpest.resize(size, Image.Resampling.LANCZOS)
        return result


@contextlib.contextmanager
def _bar_for_one_picture() -> Iterator[None]:
    """Extras counts a picture as done when it begins. Take that back, so that the bar can follow the upscaler."""
    state = shared.state
    before = state.job_no, state.sampling_step, state.sampling_steps
    state.job_no, state.sampling_step, state.sampling_steps = max(0, state.job_no - 1), 0, _BAR_STEPS
    try:
        yield
    finally:
        state.job_no, state.sampling_step, state.sampling_steps = before


class Extras:
    def __init__(self, contexts: Contexts, chosen: Callable[[], Settings]) -> None:
        self._contexts, self._chosen = contexts, chosen
        self._outcomes: dict[str, _Outcome] = {}
        self._first_of_blend: tuple[object, tuple[int, int]] = None, (0, 0)

    def upscale(
        self,
        original: Callable[..., Any],
        script: object,
        image: Image.Image,
        info: dict[str, object],
        upscaler: ListedUpscaler,
        *args: object,
    ) -> Image.Image:
        """Stand in for the method through which Extras calls an upscaler, caches its result and crops that."""
        generation = self._contexts.of_the_generation()
        is_ticked = SEAMLESS in info or bool(generation and generation.is_ticked)
        wraps = is_ticked or bool(generation and generation.wraps)
        step = _Step(wraps=wraps, is_ticked=is_ticked, is_in_a_generation=bool(generation))
        is_second_of_blend = "Postprocess upscaler" in info and self._first_of_blend[0] is info
        if not (generation or is_second_of_blend):
            self._contexts.on_screen = []
        upscaler = self._for_the_cache(upscaler, step, image, args)
        try:
            with self._contexts.during(step):
                result = original(script, Texture.of(image.copy()) if is_ticked else image, info, upscaler, *args)
        except _StoppedError:
            self._contexts.on_screen += step.upscales
            info["FastNorm upscale"] = "stopped"
            shared.state.skipped |= not generation  # Extras then neither shows nor saves the picture
            result = image
        else:
            outcome = self._outcomes.get(upscaler.name, _Outcome([], result.size, tiles=False))
            self._contexts.on_screen += outcome.upscales
            info.update(labels(outcome.upscales))
            if is_ticked and info.get(SEAMLESS) in (None, True):  # a blend tiles only if both its parts do
                info[SEAMLESS] = _seamless_label(outcome, result)
        # The host blends two upscalers' results, but only some upscalers keep a size that is no multiple of 8.
        if is_second_of_blend:
            return result.resize(self._first_of_blend[1], Image.Resampling.LANCZOS)
        self._first_of_blend = info, result.size
        return result

    def _for_the_cache(
        self, upscaler: ListedUpscaler, step: _Step, image: Image.Image, options: tuple[object, ...]
    ) -> ListedUpscaler:
        """Return a copy of the upscaler that runs through `step`, and notes its outcome under its own name.

        The host's cache goes by the upscaler's name, so the copy's name holds all that the result depends on.
        """

        def run(*args: Any) -> Image.Image:
            result = step.run(upscaler.scaler, *args)
            if step.is_stopped() and chosen.enabled:
                raise _StoppedError
            self._outcomes[stand_in.name] = _Outcome(step.upscales, result.size, isinstance(result, Texture))
            return result

        chosen, stand_in = self._chosen(), copy.copy(upscaler)
        stand_in.name += str(hash((step.wraps, step.is_ticked, chosen, options, image.size, image.tobytes())))
        stand_in.scaler = copy.copy(upscaler.scaler)
        stand_in.scaler.upscale = run
        return stand_in


def _seamless_label(outcome: _Outcome, result: Image.Image) -> bool | str:
    if not outcome.tiles:
        return "No. This upscaler cannot wrap around the edges."
    if result.size != outcome.size:
        return "No. A crop cannot tile. Untick Crop to fit or keep the texture's proportions."
    return True


def checkbox() -> type | None:
    """Return the class of the script with the box Seamless, or None in a host that could not run it early enough."""
    base: Any = getattr(sys.modules.get("modules.scripts_postprocessing"), "ScriptPostprocessing", None)
    if not hasattr(base, "process_firstpass"):
        return None

    class SeamlessScript(base):
        name, order = SEAMLESS, 1001  # just below Upscale

        def ui(self) -> dict[str, Any]:
            label = "Seamless: upscale a tiling texture so that it still tiles"
            return {"seamless": gr.Checkbox(False, label=label, elem_id="fastnorm_seamless")}

        def process_firstpass(self, pp: Postprocessed, seamless: bool | None = None) -> None:
            """Note that the picture is to wrap. The API cannot tick the box, so there the Tiling setting decides."""
            if shared.opts.data.get("tiling") if seamless is None else seamless:
                pp.info[SEAMLESS] = None  # the host shows no such entry until an upscaler has wrapped

    return SeamlessScript
