"""Give A1111 half mode, in which the model runs in fp16 with no casting.

This is A1111's `--precision half`, but it can be switched while the WebUI runs, and casting stays on wherever the host
counts on it.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from modules import devices, shared
from torch import Tensor

from ...ops.widening import cpu_has_half_operations
from ...patching import known
from ...patching.edits import Options, modules_of
from ...patching.families import ldm
from ...patching.walk import patch, remove
from ...runtime import notices, torch_compat
from ...runtime.undo import UndoLog
from .places import locate, module_at

TOPIC, CASTING, FLOAT32 = "half mode", "casting", "float32"
"""Notices have these topics: half mode is ignored, it keeps casting on, or its flag stands in for --no-half."""
_FED_FLOAT32 = (
    "modules.sd_models_config:is_using_v_parameterization_for_sd2",
    "modules.processing:StableDiffusionProcessing.depth2img_image_conditioning",
    "modules.processing:StableDiffusionProcessing.unclip_image_conditioning",
    "modules.interrogate:InterrogateModels.interrogate",
    "modules.deepbooru:DeepDanbooru.tag_multi",
)
_casting = ContextVar("casting", default=False)
_attention_layers: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()  # and their blocks, of the UNet on a card


def flag_is_given() -> bool:
    """Return whether FastNorm's --force-fp16 is given.

    A host that has its own flag of that name acts on it by itself.
    """
    return getattr(shared.cmd_opts, "fastnorm_added_its_flag", False) and shared.cmd_opts.force_fp16


def name() -> str:
    return "--force-fp16" if flag_is_given() else "half mode"


class HalfMode:
    def __init__(self) -> None:
        self._entered = False
        self._text_encoders: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._unets: weakref.WeakKeyDictionary[torch.nn.Module, torch.dtype] = weakref.WeakKeyDictionary()

    def enter(self, log: UndoLog) -> None:
        if not hasattr(devices, "force_fp16"):
            notices.post(TOPIC, f"{name()} is ignored, as this WebUI has no half mode (A1111 has from 1.10).")
            return
        if devices.device.type == "cpu" and not cpu_has_half_operations():
            if flag_is_given():
                _enter_float32(log)
            else:  # the model is loaded already
                notices.post(
                    TOPIC, f"{name()} is ignored, as torch {torch.__version__} lacks half operations on the CPU."
                )
            return

        log.record(functools.partial(self._leave, devices.force_fp16))
        for owner, function in locate(_FED_FLOAT32):
            log.wrap(owner, function, _with_casting)
        for owner, function in locate(["modules.hypernetworks.hypernetwork:HypernetworkModule.forward"]):
            log.wrap(owner, function, _in_its_own_dtype)
        log.wrap(devices, "autocast", _autocast)
        log.wrap(devices, "cond_cast_unet", _cast_for_unet)
        devices.force_fp16 = self._entered = True
        for library in ldm.LIBRARIES:
            norm_class = getattr(sys.modules.get(f"{library}.{ldm.UTIL}"), "GroupNorm32", None)
            if norm_class and ldm.is_from_a_library(norm_class):
                # The host rebinds GroupNorm32 to GroupNorm for this. AnimateDiff's wrapper would then reach every norm.
                log.replace(norm_class, "forward", ldm.without_upcast)

    def sync(self, sd_model: object) -> None:
        """Bring the model in step with half mode, and keep the host's casting on for as long as something needs it."""
        if self._entered:
            unet = module_at(sd_model, "model.diffusion_model")
            if unet is not None and devices.device.type != "cpu":
                names = ("CrossAttention", "BasicTransformerBlock")
                _attention_layers.update(layer for layer in modules_of(unet) if type(layer).__name__ in names)
            devices.force_fp16 = not _needs_casting()
            news = f"{name()} with FP8 weights needs casting, so casting stays on."
            notices.post(CASTING, news if devices.fp8 else None)
            # Whatever the toggle says, since the host caches a prompt's encoding across changes of it.
            encoder = getattr(sd_model, "cond_stage_model", None)
            if devices.device.type == "cpu" and isinstance(encoder, torch.nn.Module):
                self._text_encoders.add(encoder)
                patch(encoder, Options(on_cpu=True))
            is_half = getattr(devices, "dtype_unet", None) is torch.float16
            if is_half and unet is not None and unet not in self._unets and "dtype" in vars(unet):
                self._unets[unet] = vars(unet)["dtype"]
                vars(unet)["dtype"] = torch.float16  # ldm casts its input to this

    def _leave(self, force_fp16: bool) -> None:
        self._entered, devices.force_fp16 = False, force_fp16
        notices.post(CASTING, None)
        _attention_layers.clear()
        while self._text_encoders:
            remove(self._text_encoders.pop())
        while self._unets:
            unet, dtype = self._unets.popitem()
            vars(unet)["dtype"] = dtype


def _enter_float32(log: UndoLog) -> None:
    """Do what --no-half does. That is early enough, as the host loads its model after its scripts."""
    log.replace(shared.cmd_opts, "no_half", True)
    log.replace(shared.cmd_opts, "precision", "autocast")
    log.replace(devices, "force_fp16", False)
    for name in ("dtype", "dtype_vae", "dtype_unet", "dtype_inference"):
        log.replace(devices, name, torch.float32)
    notices.post(FLOAT32, f"--force-fp16 runs in fp32, as torch {torch.__version__} lacks half operations on the CPU.")


def _with_casting(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    token = _casting.set(True)
    try:
        with devices.autocast():
            return original(*args, **kwargs)
    finally:
        _casting.reset(token)
        devices.force_fp16 = not _needs_casting()


def _in_its_own_dtype(original: Callable[..., Tensor], module: torch.nn.Module, x: Tensor) -> Tensor:
    """Cast a hypernetwork's input to the dtype of its weights, which stay in float32."""
    return original(module, x.to(next(module.parameters()).dtype) if devices.force_fp16 else x)


def _autocast(original: Callable[..., Any], disable: bool = False) -> Any:
    """Stand in for the host's `autocast`, which on a CPU would cast to bfloat16 or ask for CUDA.

    The host's layer-by-layer casting works there.
    """
    devices.force_fp16 = not _needs_casting()
    if not devices.force_fp16 and devices.device.type == "cpu" and not disable:
        return _cast_on_the_cpu()
    return original(disable)


@contextlib.contextmanager
def _cast_on_the_cpu() -> Iterator[None]:
    """Cast layer by layer. In training, also turn on autocast for the loss, which is in no layer."""
    with devices.manual_cast(torch.float16), torch.autocast("cpu", torch.float16, enabled=_is_training()):
        yield


def _needs_casting() -> bool:
    return devices.fp8 or _is_training() or _casting.get() or _has_other_attention()


def _has_other_attention() -> bool:
    """Return whether an extension has its own attention in the UNet.

    Such code may count on casting, for example to multiply float32 scores by fp16 values.
    """
    layers = list(_attention_layers)
    forwards = {type(layer).forward for layer in layers}
    for layer in (layer for layer in layers if "_forward" in vars(layer) or not torch_compat.is_unwatched(layer)):
        forwards.update(vars(layer)[name] for name in ("forward", "_forward") if name in vars(layer))
        forwards.update(torch_compat.hooks_of(layer))
    return any(
        known.origin(forward).partition(".")[0] not in (*ldm.LIBRARIES, "modules", "lib_patch") for forward in forwards
    )


def _is_training() -> bool:
    """Return whether the WebUI is training, which feeds the model float32 pictures and embeddings."""
    return shared.state.job in ("train-embedding", "train-hypernetwork")


def _cast_for_unet(original: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Skip the host's cast to fp16 for a float32 VAE. `lora_functional` sends every layer's input through that cast."""
    if x.dtype == devices.dtype_vae and shared.opts.data.get("lora_functional") and not devices.unet_needs_upcast:
        return x
    return original(x)
