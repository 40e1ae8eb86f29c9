"""Report what FastNorm is doing now, as read from the loaded model, for the status route and the panel."""

from pathlib import PurePath
from typing import Any

import torch
from modules import devices
from torch import nn

from ..ops.convolution import packs
from ..ops.group_norm import GROUP_NORM
from ..patching import replay
from ..patching.walk import count_norms
from ..runtime import notices
from ..runtime.cuda import cards, cudnn_attention
from .session import Session, current_model, uses_channels_last
from .settings import Settings


def report(session: Session) -> dict[str, Any]:
    session.sync_if_idle()  # the host takes `override_settings` back with no callback
    with session.lock:
        try:
            return _read(session, current_model())
        except RuntimeError:  # an extension added a layer just then, in its own thread
            return _read(session, current_model())


def model_name(sd_model: object) -> str | None:
    file = getattr(getattr(sd_model, "sd_checkpoint_info", None), "filename", None)
    return file and PurePath(file).name


def _read(session: Session, sd_model: object) -> dict[str, Any]:
    host = session.host
    chosen, parts = session.chosen(), host.parts(sd_model)
    norms = {name: 0 if part is None else count_norms(part) for name, part in parts.items()}
    backend, fallback = _backend(chosen.backend) if any(norms.values()) else (None, None)
    unet = parts["unet"]
    return {
        "enabled": chosen.enabled,
        "model": model_name(sd_model),
        "norms": norms,
        "rules": session.coverage(),
        "dtypes": {name: _dtype(part) for name, part in parts.items()},
        "device": str(devices.device),
        "backend": backend,
        "channels_last": unet is not None and norms["unet"] > 0 and uses_channels_last(chosen, unet, devices.device),
        "packed_bytes": sum(
            packs.size(layer) for part in parts.values() if part is not None for layer in part.modules()
        ),
        "last_decode": session.last_decode.report(),
        "last_upscale": session.upscaling.contexts.last(),
        "attention": host.attention(),
        "cudnn_attention": _uses_cudnn(chosen, host.attention()),
        "replay": None if unet is None or not cards.nvidia(devices.device) else replay.describe(unet),
        "half_mode": host.is_in_half_mode(),
        "half_mode_flag": session.half_mode_flag(),
        "pending": session.is_behind(),
        "fallback": notices.standing().get("patching", fallback),
        "notices": list(notices.standing().values()),
    }


def _uses_cudnn(chosen: Settings, attention: str | None) -> bool:
    is_chosen = chosen.enabled and chosen.cudnn_attention and attention == "sdp"
    return is_chosen and cudnn_attention.is_wanted(devices.device) and cudnn_attention.CHECK not in notices.standing()


def _backend(chosen: str) -> tuple[str, str | None]:
    """Return the backend that runs, and the reason if that is torch's own kernel."""
    if chosen == "naive":
        return chosen, None
    stored = getattr(devices, "dtype_unet", torch.float32)
    place = devices.device, torch.float16 if stored.itemsize == 1 else stored  # nothing computes in FP8
    return GROUP_NORM.resolve("auto", *place), GROUP_NORM.obstacle(*place)


def _dtype(part: nn.Module | None) -> str | None:
    parameter = None if part is None else next(part.parameters(), None)
    return None if parameter is None else str(parameter.dtype).removeprefix("torch.")
