"""Run the host's model upscalers without tiles, and keep a seamless picture seamless through an upscaler."""

import copy
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import gradio as gr
import numpy as np
import torch
from modules import devices, shared
from PIL import Image

from .. import runner
from ..runtime import notices, shortage
from ..runtime.undo import UndoLog
from . import overrides, settings
from .hosts import Host

UNTILED, SEAMLESS = settings.NAMES["untiled"], "FastNorm seamless"
MARGIN = 32
"""The pixels from the opposite edge that a model in tiles gets to see."""
CHUNK_PIXELS = 1 << 20
"""The host makes three float copies of what it converts to 8 bits."""


class Job(NamedTuple):
    info: dict[str, Any]
    """The entries of its infotext."""
    wraps: bool = False
    is_extras: bool = False
    is_ticked: bool = False
    """Whether it wraps because Extras asks for that, which holds whatever FastNorm's settings are."""


class _InterruptedError(Exception):
    pass


class Texture(Image.Image):
    """A picture that tiles. The host fits an upscaler's result to its size with `resize`, so that must wrap too."""

    @staticmethod
    def of(image: Image.Image) -> Image.Image:
        image.__class__ = Texture
        return image

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Image.Image:
        if box or min(size) < 1 or self.mode not in ("L", "RGB", "RGBA"):
            return super().resize(size, resample, box, reducing_gap)
        margin = math.ceil(3 * max(1, self.width / size[0], self.height / size[1]))  # Lanczos reaches furthest
        box = (margin, margin, margin + self.width, margin + self.height)
        return Texture.of(_with_margin(self, margin).resize(size, resample, box))


class Upscaling:
    def __init__(self, host: Host, chosen: Callable[[], settings.Settings]) -> None:
        self.patches = UndoLog()
        self.last: dict[str, Any] | None = None
        """How the last model upscaler ran."""
        self._host, self._chosen = host, chosen
        self._job, self._job_began = Job({}), None
        self._cached_info: dict[str, dict[str, Any]] = {}
        self._first_of_blend: tuple[Any, Any] = None, None

    def install(self) -> None:
        self.patches.undo()
        for places, wrapper in (
            (self._host.tilers(), self._with_model),
            (self._host.attention_tilers(), self._with_attention_model),
            (self._host.extras_upscalers(), self._in_extras),
        ):
            for owner, name in places:
                self.patches.wrap(owner, name, wrapper)

    def follow(self, p: Any) -> None:
        """Upscale for this request, until the next one or the end of the host's job."""
        if (tiling := getattr(p, "tiling", None)) is None:
            tiling = overrides.of(p).get("tiling", shared.opts.data.get("tiling"))
        self._job, self._job_began = Job(p.extra_generation_params, bool(tiling)), shared.state.time_start

    def job(self) -> Job:
        is_running = shared.state.job and shared.state.time_start == self._job_began
        return self._job if is_running or self._job.is_extras else Job({})

    def _why_off(self) -> str | None:
        chosen = self._chosen()
        fields = [field for field in ("enabled", "untiled") if not getattr(chosen, field)]
        return f"“{settings.LABELS[fields[0]]}” was off" if fields else None

    def _in_extras(
        self, original: Callable[..., Any], script: Any, image: Image.Image, info: Any, upscaler: Any, *args: Any
    ) -> Image.Image:
        """Also where Extras' upscaling is a step of a generation."""
        is_ticked, outer = SEAMLESS in info, self._job
        wraps, upscaler = is_ticked or self.job().wraps, copy.copy(upscaler)
        upscaler.name += f" {wraps} {is_ticked} {self._why_off()}"  # for the host's cache
        self._job = job = Job(self._cached_info.setdefault(upscaler.name, {}), wraps, True, is_ticked)
        try:
            result = original(script, Texture.of(image.copy()) if is_ticked else image, info, upscaler, *args)
        finally:
            self._job = outer
        if job.info.get(UNTILED):
            info[UNTILED] = True
        # The host blends two upscalers' results, and only FIR upscalers keep a size that is no multiple of 8.
        if "Postprocess upscaler" in info and self._first_of_blend[0] is info:
            return result.resize(self._first_of_blend[1], Image.Resampling.LANCZOS)
        self._first_of_blend = info, result.size
        return result

    def _with_model(self, original: Callable[..., Any], model: Any, img: Image.Image, **options: Any) -> Image.Image:
        if not (why_not := self._why_off()):
            try:
                return self._finish(model, self._without_tiles(model, img), None, self.job().wraps)
            except _InterruptedError:
                self.job().info[UNTILED] = None
                return img  # as the host does
            except runner.Refusal as refusal:
                why_not = str(refusal)
            except Exception as error:
                why_not = "memory ran out" if shortage.has_run_out(error) else f"of {notices.one_line(error)}"
                notices.say(f"the upscaler runs in the WebUI's tiles, as {why_not}.")
            devices.torch_gc()
        return self._in_tiles(lambda image: original(model, image, **options), model, img, why_not)

    def _with_attention_model(
        self, original: Callable[..., Any], img: Image.Image, model: Any, **options: Any
    ) -> Image.Image:
        why_not = self._why_off() or "SwinIR and ScuNET have attention, which FastNorm cannot run in strips"
        return self._in_tiles(lambda image: original(image, model, **options), model, img, why_not)

    def _without_tiles(self, model: Any, image: Image.Image) -> Image.Image:
        def advance(done: float) -> None:
            if shared.state.interrupted:
                raise _InterruptedError
            shared.state.textinfo = f"Upscaling {done:.0%}"

        module, text, log = getattr(model, "model", model), shared.state.textinfo, UndoLog()
        try:
            self._host.prepare_upscaler(log)
            with torch.inference_mode(), devices.without_autocast():
                x = self._host.upscalers_input(image, next(module.parameters()))
                y = runner.upscale(module, model, x, wraps=self.job().wraps, progress=advance)
                height, width = y.shape[2:]
                result, rows = Image.new("RGB", (width, height), None), max(1, CHUNK_PIXELS // width)
                for top in range(0, height, rows):
                    result.paste(self._host.upscalers_picture(y[:, :, top : top + rows]), (0, top))
                return result
        finally:
            log.undo()
            shared.state.textinfo = text

    def _in_tiles(self, run: Callable[..., Image.Image], model: Any, image: Image.Image, why_not: str) -> Image.Image:
        """With the setting off, a generation gets the host's own picture, also under Tiling."""
        job = self.job()
        if not job.wraps or (self._why_off() and not job.is_ticked):
            return self._finish(model, run(image), why_not, False)
        result = run(padded := _with_margin(image.convert("RGB"), MARGIN))
        margin = MARGIN * result.width // padded.width
        result = result.crop((margin, margin, result.width - margin, result.height - margin))
        return self._finish(model, result, why_not, True)

    def _finish(self, model: Any, result: Image.Image, why_not: str | None, wraps: bool) -> Image.Image:
        """The infotext has the key if the setting changed the picture."""
        architecture = getattr(getattr(model, "architecture", None), "name", type(model).__name__)
        self.last = {"architecture": architecture, "why_not": why_not, "wraps": wraps}
        if not self._why_off():
            self.job().info[UNTILED] = wraps or not why_not or None
        return Texture.of(result) if wraps else result


def _with_margin(image: Image.Image, margin: int) -> Image.Image:
    pixels = np.asarray(image)
    return Image.fromarray(np.pad(pixels, [(margin, margin), (margin, margin), (0, 0)][: pixels.ndim], "wrap"))


def checkbox_for_extras() -> type | None:
    """The script's class, or None in a host that could not run it before Extras' upscaling."""
    base: Any = getattr(sys.modules.get("modules.scripts_postprocessing"), "ScriptPostprocessing", None)
    if not hasattr(base, "process_firstpass"):
        return None

    class SeamlessScript(base):
        name, order = SEAMLESS, 1001  # just below Upscale

        def ui(self) -> dict[str, Any]:
            label = "Seamless: upscale a tiling texture so that it still tiles"
            return {"seamless": gr.Checkbox(False, label=label, elem_id="fastnorm_seamless")}

        def process_firstpass(self, pp: Any, seamless: bool | None = None) -> None:
            """The API has no way to tick the box, so there the host's Tiling setting decides."""
            if shared.opts.data.get("tiling") if seamless is None else seamless:
                pp.info[SEAMLESS] = True

    return SeamlessScript
