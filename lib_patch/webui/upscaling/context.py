"""Track what the upscalers are asked to do for a picture, and what they have done to it.

The host calls an upscaler with no word of the request, so FastNorm follows each request through its callbacks.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from modules import shared
from PIL import Image

from .. import jobs, overrides, settings
from ..protocols import Request
from .textures import Texture

UNTILED, SEAMLESS, TILE_MARGIN = settings.NAMES["untiled"], "FastNorm seamless", "FastNorm tile margin"
"""These are keys of the infotext, the text of settings that is saved with a picture."""
MARGIN = 32
"""A model that runs in tiles sees this many pixels from a texture's opposite edge."""
_FILTERS = ("None", "Latent", "Lanczos", "Nearest", "FIR ")  # how the names of upscalers with no model begin


def has_a_model(upscaler_name: object) -> bool:
    return bool(upscaler_name) and not str(upscaler_name).startswith(_FILTERS)


class Upscale(NamedTuple):
    """One run of an upscaler."""

    architecture: str | None = None
    """The name of the model's architecture, or None for a filter."""
    why_not: str | None = None
    """Why the model kept the WebUI's tiles, if it did."""
    wraps: bool = False
    """Whether the upscaler took the picture's opposite edges for neighbours, so that a texture still tiles."""
    stopped: bool = False


def labels(upscales: list[Upscale]) -> dict[str, object]:
    """Return the entries that those runs add to a picture's infotext."""
    by_models = [each for each in upscales if each.architecture and not each.stopped]
    found: dict[str, object] = {}
    if any(not each.why_not for each in by_models):
        found[UNTILED] = True
    if any(each.why_not and each.wraps for each in by_models):
        found[TILE_MARGIN] = MARGIN
    return found


@dataclass(kw_only=True)
class Context:
    """The upscaling of one batch of a generation. The default suits an upscaler that runs outside any request."""

    wraps: bool = False
    is_ticked: bool = False
    """Whether upscalers wrap because the box Seamless asks for that, which holds whatever FastNorm's settings are."""
    has_exact_size: bool = False
    """Whether a result may have a size that is no multiple of 8."""
    upscales: list[Upscale] = field(default_factory=list)
    info: dict[str, object] = field(default_factory=dict)
    """The entries of the infotext, which `add` keeps true."""

    def is_stopped(self) -> bool:
        """Return whether the user pressed Interrupt.

        Skip does not count, since a generation would go on from the plain resize that the host then makes.
        """
        return shared.state.interrupted

    def show_progress(self, done: float, *, width: int, scale: int) -> None:
        """Show the share that is done of one run of a model with that scale, on a picture of that width."""
        shared.state.textinfo = f"Upscaling {done:.0%}"

    def add(self, upscale: Upscale, result: Image.Image) -> Image.Image:
        """Note a run of an upscaler, and return its result for the host."""
        self.upscales.append(upscale)
        self.write_labels()
        return Texture.of(result) if upscale.wraps else result

    def write_labels(self) -> None:
        self.info.update(labels(self.upscales))
        if self.is_ticked and self.upscales:
            self.info[SEAMLESS] = all(each.wraps and not each.stopped for each in self.upscales) or None


class Contexts:
    """Holds the context of the picture that is being made.

    A picture is upscaled in up to three phases: by a script such as SD upscale, when img2img prepares its input, and
    within a batch. Each phase starts from the upscales of the phase before, which are kept on the request. The
    infotext's own dictionary would not do, because all the cells of a plot and all the files of a folder share it.
    """

    def __init__(self) -> None:
        self.on_screen: list[Upscale] = []
        """The upscales of the latest picture."""
        self._request = Context()
        self._job: object | None = None
        self._step: Context | None = None

    def current(self) -> Context:
        return self._step or self.of_the_generation() or Context(upscales=self.on_screen)

    def of_the_generation(self) -> Context | None:
        return self._request if jobs.is_running(self._job) else None

    @contextlib.contextmanager
    def during(self, step: Context) -> Iterator[None]:
        outer, self._step = self._step, step
        try:
            yield
        finally:
            self._step = outer

    def begin_script(self, p: Request) -> None:
        p.fastnorm_by_script = self.on_screen = self._follow(p, []).upscales

    def begin_request(self, p: Request, *, untiled_label: bool | None) -> None:
        """Start a request. `untiled_label` is what the infotext says of that setting if no model runs without tiles.

        Nothing is taken out of the infotext here: ADetailer calls this again after a picture has been upscaled.
        """
        p.fastnorm_untiled_label = untiled_label
        p.fastnorm_before_batches = self._follow(p, getattr(p, "fastnorm_by_script", [])).upscales

    def begin_batch(self, p: Request) -> None:
        context = self._follow(p, getattr(p, "fastnorm_before_batches", []))
        context.info.update({UNTILED: getattr(p, "fastnorm_untiled_label", None), TILE_MARGIN: None, SEAMLESS: None})
        context.write_labels()
        if getattr(p, "fastnorm_by_script", None):  # SD upscale paints its tiles one by one, and they do not join up
            context.info[SEAMLESS] = None
        self.on_screen = context.upscales

    def last(self) -> dict[str, object] | None:
        """Return the status route's `last_upscale`."""
        return next((each._asdict() for each in reversed(self.on_screen) if each.architecture), None)

    def _follow(self, p: Request, earlier: list[Upscale]) -> Context:
        if (tiling := getattr(p, "tiling", None)) is None:
            tiling = overrides.of(p).get("tiling", shared.opts.data.get("tiling"))
        is_ticked, self._job = _is_ticked(p), jobs.current()
        self._request = Context(
            wraps=is_ticked or bool(tiling), is_ticked=is_ticked, upscales=list(earlier), info=p.extra_generation_params
        )
        return self._request


def _is_ticked(p: Request) -> bool:
    """Return whether the box Seamless is ticked in txt2img or img2img, where the host may show Extras' controls.

    The host hands the box's value to FastNorm's script only after the upscaler has run.
    """
    shown = getattr(getattr(p, "scripts", None), "alwayson_scripts", ())
    boxes = (each for each in shown if getattr(getattr(each, "script", None), "name", None) == SEAMLESS)
    return any(any(p.script_args[box.args_from : box.args_to]) for box in boxes)
