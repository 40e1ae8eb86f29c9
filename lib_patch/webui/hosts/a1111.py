"""A1111, and what its forks have in common with it."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from modules import devices, shared
from torch import nn

from ...patching import known
from ...runtime.undo import UndoLog
from .attention import Attention
from .half_mode import HalfMode

_WRAPPERS = "modules.sd_hijack_utils"


class A1111:
    name = "A1111 or compatible"
    control_models: tuple[str, ...] = ()
    """Classes that the host builds with no callback, from blocks that are neither ldm's nor sgm's."""

    def __init__(self) -> None:
        self._half_mode, self._attention = HalfMode(), Attention()

    def parts(self, sd_model: Any) -> dict[str, nn.Module | None]:
        """The UNet and the VAE, or None for one that is missing. A diffusers pipeline has them by those names."""
        return {
            "unet": module_at(sd_model, "model.diffusion_model", "unet"),
            "vae": module_at(sd_model, "first_stage_model", "vae"),
        }

    def load_model(self) -> Any:
        """The model that the next picture would use."""
        return shared.sd_model

    def full_precision_flag(self) -> str | None:
        """The flag, if any, by which the user keeps the model in fp32."""
        if getattr(shared.cmd_opts, "no_half", False):
            return "--no-half"
        return "--precision full" if getattr(shared.cmd_opts, "precision", None) == "full" else None

    def enter_half_mode(self, log: UndoLog) -> None:
        self._half_mode.enter(log)

    def is_in_half_mode(self) -> bool:
        return bool(getattr(devices, "force_fp16", False))

    def choose_attention(self, fastest: bool) -> None:
        self._attention.sync(fastest)

    def attention(self) -> str | None:
        """The name of the UNet's attention."""
        return self._attention.name()

    def drop_idle_wrappers(self, log: UndoLog) -> None:
        """On a card the host wraps ldm's GEGLU for --upcast-sampling, which hides the formula even without that flag."""
        cls = getattr(sys.modules.get(f"ldm.{known.ATTENTION}"), "GEGLU", None)
        condition = getattr(sys.modules.get("modules.sd_hijack_unet"), "unet_needs_upcast", None)
        if cls and condition and not shared.cmd_opts.upcast_sampling:
            cells = getattr(cls.forward, "__closure__", None) or ()
            wrapper = vars(cells[0].cell_contents) if len(cells) == 1 and cls.forward.__module__ == _WRAPPERS else {}
            if wrapper.get("_CondFunc__cond_func") is condition:
                log.replace(cls, "forward", wrapper["_CondFunc__orig_func"])

    def follow(self, sd_model: Any) -> None:
        """Bring the host's own state in step with the model, as FastNorm has just left it."""
        self._half_mode.sync(sd_model)


def module_at(root: Any, *paths: str) -> nn.Module | None:
    """The module at the first of these dotted paths that leads to one."""
    return next((found for path in paths if isinstance(found := _walk(root, path.split(".")), nn.Module)), None)


def locate(names: Iterable[str]) -> Iterator[tuple[Any, str]]:
    """The owner and the last name of each "module:dotted.name" that this version of the host has imported."""
    for name in names:
        module, _, path = name.partition(":")
        *steps, last = path.split(".")
        if hasattr(owner := _walk(sys.modules.get(module), steps), last):
            yield owner, last


def _walk(root: Any, steps: Iterable[str]) -> Any:
    for step in steps:
        root = getattr(root, step, None)
    return root
