"""Run the host's model upscalers without tiles, or else in the host's tiles with a margin that wraps."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from modules import devices, shared
from PIL import Image
from torch import Tensor, nn

from ... import runner
from ...ops.convolution import engines
from ...runtime import notices, shortage
from ...runtime.undo import UndoLog
from .. import settings
from ..hosts import Host
from ..protocols import ImageModel
from .context import MARGIN, Contexts, Upscale
from .extras import Extras
from .textures import with_margin

CHUNK_PIXELS = 1 << 20
"""A result is converted to 8 bits this many pixels at a time, as the host makes three float copies to do so."""


class _InterruptedError(Exception):
    pass


class Upscaling:
    def __init__(self, host: Host, chosen: Callable[[], settings.Settings]) -> None:
        self.patches = UndoLog()
        self.contexts = Contexts()
        self._host, self._chosen = host, chosen

    def install(self) -> None:
        self.patches.undo()
        for places, wrapper in (
            (self._host.tilers(), self._with_model),
            (self._host.attention_tilers(), self._with_attention_model),
            (self._host.extras_upscalers(), Extras(self.contexts, self._chosen).upscale),
        ):
            for owner, name in places:
                self.patches.wrap(owner, name, wrapper)

    def _why_off(self) -> str | None:
        chosen = self._chosen()
        fields = [field for field in ("enabled", "untiled") if not getattr(chosen, field)]
        return f"“{settings.LABELS[fields[0]]}” was off" if fields else None

    def _with_model(
        self, original: Callable[..., Any], model: ImageModel, img: Image.Image, **options: object
    ) -> Image.Image:
        context = self.contexts.current()
        if not (why_not := self._why_off()):
            try:
                return context.add(Upscale(_architecture(model), wraps=context.wraps), self._without_tiles(model, img))
            except _InterruptedError:
                return context.add(Upscale(_architecture(model), stopped=True), img)  # the host returns its input too
            except runner.Refusal as refusal:
                why_not = str(refusal)
            except Exception as error:
                why_not = "memory ran out" if shortage.has_run_out(error) else f"of {notices.one_line(error)}"
                notices.say(f"the upscaler runs in the WebUI's tiles, as {why_not}.")
            devices.torch_gc()
        return self._in_tiles(lambda image: original(model, image, **options), model, img, why_not)

    def _with_attention_model(
        self, original: Callable[..., Any], img: Image.Image, model: ImageModel, **options: object
    ) -> Image.Image:
        why_not = self._why_off() or f"FastNorm cannot run {_architecture(model)} without tiles"
        return self._in_tiles(lambda image: original(image, model, **options), model, img, why_not)

    def _without_tiles(self, model: ImageModel, image: Image.Image) -> Image.Image:
        def advance(done: float) -> None:
            if context.is_stopped():
                raise _InterruptedError
            context.show_progress(done, width=image.width, scale=getattr(model, "scale", 1))

        context = self.contexts.current()
        module: Any = getattr(model, "model", model)
        text, log = shared.state.textinfo, UndoLog()
        try:
            self._host.prepare_upscaler(log)
            with torch.inference_mode(), devices.without_autocast():
                x = self._host.upscalers_input(image, next(module.parameters()))
                upscale = functools.partial(runner.upscale, module, model, wraps=context.wraps, progress=advance)
                y = _in_half(module, upscale, x) if self._follows_half_mode(model, x) else None
                y = upscale(x) if y is None else y
                height, width = y.shape[2:]
                result, rows = Image.new("RGB", (width, height), None), max(1, CHUNK_PIXELS // width)
                for top in range(0, height, rows):
                    result.paste(self._host.upscalers_picture(y[:, :, top : top + rows]), (0, top))
                return result
        finally:
            log.undo()
            shared.state.textinfo = text

    def _follows_half_mode(self, model: ImageModel, x: Tensor) -> bool:
        """Return whether to run in fp16 a model that the host has loaded in float32, if spandrel says that it can."""
        may_change = x.is_cpu and x.dtype is torch.float32 and getattr(model, "supports_half", False)
        return may_change and self._host.is_in_half_mode() and engines.half_is_faster()

    def _in_tiles(
        self, run: Callable[..., Image.Image], model: ImageModel, image: Image.Image, why_not: str
    ) -> Image.Image:
        """Upscale in the host's tiles.

        With the setting off, a generation gets the host's own picture, also under Tiling.
        """
        context = self.contexts.current()
        if wraps := context.is_ticked or (context.wraps and not self._why_off()):
            result = run(padded := with_margin(image.convert("RGB"), MARGIN))
            margin = MARGIN * result.width // padded.width
            result = result.crop((margin, margin, result.width - margin, result.height - margin))
        else:
            result = run(image)
        return context.add(
            Upscale(_architecture(model), why_not=why_not, wraps=wraps, stopped=context.is_stopped()), result
        )


def _in_half(module: nn.Module, upscale: Callable[[Tensor], Tensor], x: Tensor) -> Tensor | None:
    """Upscale with fp16 copies of the model's tensors. Return None if the result has overflowed."""
    originals = {tensor: tensor.data for tensor in (*module.parameters(), *module.buffers()) if tensor.dtype is x.dtype}
    try:
        for tensor, data in originals.items():
            tensor.data = data.half()
        y = upscale(x.half())
    finally:
        for tensor, data in originals.items():
            tensor.data = data
    return y if all(extreme.isfinite() for extreme in y.aminmax()) else None


def _architecture(model: ImageModel) -> str:
    return getattr(getattr(model, "architecture", None), "name", type(model).__name__)
