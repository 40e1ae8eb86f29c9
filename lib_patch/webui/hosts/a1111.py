"""A1111, and what its forks have in common with it."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from modules import devices, shared
from torch import nn

from ...patching import known
from ...runtime.undo import UndoLog
from .attention import Attention
from .half_mode import HalfMode

_WRAPPED = (
    *(f"ldm.{known.ATTENTION}:{cls}.forward" for cls in ("GEGLU", "SpatialTransformer")),
    f"ldm.{known.UTIL}:GroupNorm32.forward",
)
_PARTS, _TRANSFORMER_FORMULA = ("orig", "sub", "cond"), "eaf9ef86d508bcba"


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

    def vouch_for_wrappers(self) -> None:
        """The host wraps three of ldm's forwards: two for --upcast-sampling, and one to save copies."""
        for_upcasting = getattr(sys.modules.get("modules.sd_hijack_unet"), "unet_needs_upcast", None)
        for cls, name in locate(_WRAPPED) if for_upcasting else ():
            forward = getattr(cls, name)
            wrapper = inspect.getclosurevars(forward).nonlocals.get("self") if inspect.isfunction(forward) else None
            original, substitute, condition = (getattr(wrapper, f"_CondFunc__{part}_func", None) for part in _PARTS)
            is_idle = condition is for_upcasting and not shared.cmd_opts.upcast_sampling
            if is_idle or known.formula(substitute) == _TRANSFORMER_FORMULA:
                known.vouch(forward, original)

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
