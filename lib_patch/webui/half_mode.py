"""--force-fp16: the host's `--precision half`, entered after the check that refuses --no-half-vae.

It does not depend on FastNorm's toggle, so on and off compare like with like.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from modules import devices, shared
from torch import Tensor

from .. import notices
from ..patching import classes
from ..patching.model import Options, patch, remove
from ..patching.undo import UndoLog

_TOPIC = "--force-fp16"
_entered = False
_text_encoders: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


def enter(log: UndoLog) -> None:
    global _entered
    flags = shared.cmd_opts
    if not getattr(flags, "force_fp16", False):
        return
    if flags.no_half or flags.precision == "full":
        other = "--no-half" if flags.no_half else "--precision full"
        notices.post(_TOPIC, f"--force-fp16 conflicts with {other}, and is ignored.")
        return
    if not hasattr(devices, "force_fp16"):
        notices.post(_TOPIC, "--force-fp16 is ignored, as this WebUI has no half mode (A1111 has from 1.10).")
        return
    if devices.device.type == "cpu" and not cpu_has_half_operations():
        _enter_float32(log)
        return

    log.record(_leave, force_fp16=devices.force_fp16)
    log.replace(flags, "precision", "half")
    log.wrap(devices, "autocast", _autocast)
    log.wrap(devices, "cond_cast_unet", _cast_for_unet)
    devices.force_fp16 = _entered = True
    # As the host's force_model_fp16(), which cannot be undone and needs both libraries.
    for library in classes.LIBRARIES:
        if util := sys.modules.get(f"{library}.{classes.UTIL}"):
            log.replace(util, "GroupNorm32", torch.nn.GroupNorm)


def cpu_has_half_operations() -> bool:
    """Besides the products, which we can widen."""
    try:
        torch.layer_norm(torch.ones(2, dtype=torch.float16, device="cpu"), (2,)).softmax(0)
    except RuntimeError:
        return False
    return True


def _enter_float32(log: UndoLog) -> None:
    """What --no-half does. The host loads its model after its scripts."""
    log.replace(shared.cmd_opts, "no_half", True)
    log.replace(shared.cmd_opts, "precision", "autocast")
    log.replace(devices, "force_fp16", False)
    for name in ("dtype", "dtype_vae", "dtype_unet", "dtype_inference"):
        log.replace(devices, name, torch.float32)
    notices.post(_TOPIC, f"--force-fp16 runs in fp32, as torch {torch.__version__} lacks half operations on the CPU.")


def _autocast(original: Callable[..., Any], disable: bool = False) -> Any:
    """For FP8 on a CPU the host casts to bfloat16, which fails on an fp16 model. Its layer-by-layer casting works."""
    if devices.fp8 and devices.device.type == "cpu" and not disable:
        return devices.manual_cast(torch.float16)
    return original(disable)


def _cast_for_unet(original: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`lora_functional` sends every layer's input through this cast to fp16, which a float32 VAE cannot take."""
    if x.dtype == devices.dtype_vae and shared.opts.data.get("lora_functional") and not devices.unet_needs_upcast:
        return x
    return original(x)


def _leave(_: Any, force_fp16: bool) -> None:
    global _entered
    _entered, devices.force_fp16 = False, force_fp16
    while _text_encoders:
        remove(_text_encoders.pop())


def sync(sd_model: Any, unet: torch.nn.Module | None) -> None:
    """Half mode turns the host's casting off. Keep it on for as long as something needs it."""
    if _entered:
        conflict = _conflict(unet)
        devices.force_fp16 = conflict is None
        notices.post(_TOPIC, conflict and f"--force-fp16 with {conflict} needs casting, so casting stays on.")
        # Whatever the toggle says, since the host caches a prompt's encoding across changes of it.
        encoder = getattr(sd_model, "cond_stage_model", None)
        if devices.device.type == "cpu" and isinstance(encoder, torch.nn.Module):
            _text_encoders.add(encoder)
            patch(encoder, Options(on_cpu=True))


def _conflict(unet: torch.nn.Module | None) -> str | None:
    if devices.fp8:
        return "FP8 weights"
    if unet is not None and any(type(module).__name__ == "GroupNorm32" for module in unet.modules()):
        return "a model loaded before FastNorm started"
    return None
