"""Keep the host's models in step with the settings, through one idempotent `sync`."""

import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from modules import call_queue, devices, modelloader, sd_models, shared
from torch import nn

from .. import notices
from ..patching import adapters, channels_last, state_dict
from ..patching.builders import Builders
from ..patching.model import Options, patch, remove
from ..patching.undo import UndoLog
from . import half_mode, settings
from .settings import Settings


def _report_failure(error: Exception) -> None:
    notices.post("patching", f"patching failed, so the model stays stock ({notices.one_line(error)}).")


_lock = threading.RLock()
_host_patches = UndoLog()
_builders = Builders(_report_failure)
_synced: tuple[Settings, bool] | None = None
_spandrel_models: "weakref.WeakKeyDictionary[nn.Module, torch.device]" = weakref.WeakKeyDictionary()


def load() -> None:
    with _lock:
        unload()
        half_mode.enter(_host_patches)
        if hasattr(sd_models, "load_model_weights"):
            _host_patches.wrap(sd_models, "load_model_weights", _without_copies)
        if hasattr(modelloader, "load_spandrel_model"):
            _host_patches.wrap(modelloader, "load_spandrel_model", _load_spandrel_model)
        sync()  # after Reload UI there is a model already, and no callback for it


def unload() -> None:
    with _lock:
        _restore()
        _host_patches.undo()


def sync() -> Settings:
    """Bring every loaded model to the settings, and return those now in effect."""
    global _synced
    with _lock:
        wanted = _wanted()
        chosen = wanted[0]
        try:
            half_mode.sync(current_model(), parts(current_model())["unet"])
            if wanted != _synced:
                _restore()
                if chosen.enabled:
                    _builders.start(_options(*wanted, devices.device), vae=chosen.vae)
                    adapters.hold(_host_patches)
            for name, part in _all_parts():
                if chosen.enabled and (name != "vae" or chosen.vae):
                    patch(part, _options(*wanted, _spandrel_models.get(part, devices.device), part))
        except Exception as error:
            _restore()
            _report_failure(error)
            return dataclasses.replace(chosen, enabled=False)
        _synced = wanted
        notices.post("patching", None)
        return chosen


def sync_if_idle() -> None:
    """Catch up with changed settings, unless a job is running: the next generation does it then."""
    if _wanted() != _synced and call_queue.queue_lock.acquire(blocking=False):
        try:
            sync()
        finally:
            call_queue.queue_lock.release()


def current_model() -> Any:
    return sd_models.model_data.sd_model  # reading shared.sd_model would load one


def parts(sd_model: Any) -> dict[str, nn.Module | None]:
    """The UNet and the VAE, or None for one that is missing."""
    unet = getattr(getattr(sd_model, "model", None), "diffusion_model", None)
    return {"unet": unet, "vae": getattr(sd_model, "first_stage_model", None)}


def uses_channels_last(chosen: Settings, part: nn.Module, device: torch.device) -> bool:
    if chosen.channels_last == "off" or not channels_last.knows(part):
        return False
    return chosen.channels_last == "on" or channels_last.pays_for(part, device)


def _options(chosen: Settings, fuse: bool, device: torch.device, part: nn.Module | None = None) -> Options:
    """By the device that the part will run on: under --medvram a model waits on the CPU."""
    on_cpu = device.type == "cpu"
    return Options(
        backend="naive" if chosen.backend == "naive" else "auto",  # a named kernel would raise on another device
        channels_last=part is not None and uses_channels_last(chosen, part, device),
        fuse=fuse,
        pack=on_cpu and chosen.pack and not devices.fp8,  # FP8 is chosen to save memory, and is cast for each call
        on_cpu=on_cpu,
    )


def _wanted() -> tuple[Settings, bool]:
    """The settings, and whether to fuse: `lora_functional` adds to a layer's result before what follows it."""
    return settings.read(), not shared.opts.data.get("lora_functional")


def _all_parts() -> list[tuple[str, nn.Module]]:
    """Of cached checkpoints too: the host switches to those with no callback."""
    models = dict.fromkeys([current_model(), *getattr(sd_models.model_data, "loaded_sd_models", ())])
    found = [(name, part) for model in models for name, part in parts(model).items() if isinstance(part, nn.Module)]
    return found + [("spandrel", model) for model in _spandrel_models]


def _restore() -> None:
    global _synced
    _synced = None
    _builders.stop()
    adapters.release(_host_patches)
    for _, part in _all_parts():
        remove(part)


def _load_spandrel_model(load_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An upscaler or face restorer. Given no device, it is an ESRGAN that the host is about to move."""
    descriptor = load_model(*args, **kwargs)
    with _lock:
        device = torch.device(kwargs.get("device") or getattr(devices, "device_esrgan", devices.device))
        _spandrel_models[descriptor.model] = device
        if _synced and _synced[0].enabled:  # not `sync`, since a generation may be under way
            try:
                patch(descriptor.model, _options(*_synced, device, descriptor.model))
            except Exception as error:
                del _spandrel_models[descriptor.model]
                _report_failure(error)
    return descriptor


def _without_copies(load_model_weights: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The host calls state_dict() there just to read a shape, which must not copy every convolution."""
    with state_dict.without_copies():
        return load_model_weights(*args, **kwargs)
