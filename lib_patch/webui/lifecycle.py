"""Keep the host's models in step with the settings, through one idempotent `sync`."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from modules import call_queue, devices, modelloader, sd_models, shared
from torch import nn

from .. import notices
from ..patching import adapters, channels_last, state_dict
from ..patching.builders import Builders
from ..patching.model import Options, patch, remove
from ..patching.undo import UndoLog
from . import settings
from .hosts import half_mode, host
from .hosts.a1111 import locate
from .settings import Settings


def _report_failure(error: Exception) -> None:
    notices.post("patching", f"patching failed, so the model stays stock ({notices.one_line(error)}).")


lock = threading.RLock()
"""Held while the models change."""
_host_patches = UndoLog()
_builders = Builders(_report_failure, (getattr(*place) for place in locate(host.control_models)))
_synced: tuple[Settings, bool] | None = None
_tried: tuple[Settings, bool] | None = None  # the same, but also if patching failed
_on_trial: Settings | None = None
_patched: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # AnimateDiff takes its layers out between generations
_spandrel_models: "weakref.WeakKeyDictionary[nn.Module, torch.device]" = weakref.WeakKeyDictionary()


def load() -> None:
    current_model()  # raises in a host that keeps its model elsewhere, before anything is changed
    with lock:
        unload()
        _obey_flag()
        for owner, name in locate(host.state_dict_readers):
            _host_patches.wrap(owner, name, _without_copies)
        if hasattr(modelloader, "load_spandrel_model"):
            _host_patches.wrap(modelloader, "load_spandrel_model", _load_spandrel_model)
        sync()  # after Reload UI there is a model already, and no callback for it


def _obey_flag() -> None:
    if getattr(shared.cmd_opts, "fastnorm_added_its_flag", False) and shared.cmd_opts.force_fp16:
        if other := host.full_precision_flag():
            notices.post(half_mode.TOPIC, f"--force-fp16 conflicts with {other}, and is ignored.")
        else:
            host.enter_half_mode(_host_patches)


def unload() -> None:
    with lock:
        _host_patches.undo()
        _return_to_stock()


def sync() -> Settings:
    """Bring every loaded model to the settings, and return those now in effect."""
    global _synced, _tried
    with lock:
        _tried = wanted = _wanted()
        chosen = wanted[0]
        try:
            if wanted != _synced:
                _restore()
                if chosen.enabled:
                    _builders.start(_options(*wanted, devices.device), vae=chosen.vae)
                    adapters.hold(_host_patches)
            for name, part in _all_parts():
                if chosen.enabled and (name != "vae" or chosen.vae):
                    _patch(part, *wanted)
            _let_host_follow()
        except Exception as error:
            _return_to_stock()
            _report_failure(error)
            return dataclasses.replace(chosen, enabled=False)
        _synced = wanted
        notices.post("patching", None)
        return chosen


@contextlib.contextmanager
def trials() -> Iterator[Callable[[Settings], None]]:
    """Yield a function that puts other settings in effect, until the end. The stored ones are never touched."""

    def switch_to(trial: Settings) -> None:
        global _on_trial
        _on_trial = trial
        if sync() != trial:
            raise notices.Explained(notices.standing()["patching"])

    global _on_trial
    try:
        yield switch_to
    finally:
        _on_trial = None
        sync()


def sync_if_idle() -> None:
    """Catch up with changed settings, unless a job is running: the next generation does it then."""
    if _wanted() != _tried and call_queue.queue_lock.acquire(blocking=False):
        try:
            sync()
        finally:
            call_queue.queue_lock.release()


def current_model() -> Any:
    return sd_models.model_data.sd_model  # reading shared.sd_model would load one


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
        pack=on_cpu and chosen.pack and not getattr(devices, "fp8", False),  # FP8 is chosen to save memory
        on_cpu=on_cpu,
    )


def _wanted() -> tuple[Settings, bool]:
    """The settings, and whether to fuse: `lora_functional` adds to a layer's result before what follows it."""
    return _on_trial or settings.read(), not shared.opts.data.get("lora_functional")


def _all_models() -> list[Any]:
    """Cached checkpoints too: the host switches to those with no callback."""
    current, cached = current_model(), getattr(sd_models.model_data, "loaded_sd_models", ())
    return [current, *(model for model in cached if model is not current)]


def _all_parts() -> list[tuple[str, nn.Module]]:
    found = [(name, part) for model in _all_models() for name, part in host.parts(model).items() if part is not None]
    return found + [("spandrel", model) for model in _spandrel_models]


def _patch(part: nn.Module, chosen: Settings, fuse: bool) -> None:
    _patched.update(part.modules())
    patch(part, _options(chosen, fuse, _spandrel_models.get(part, devices.device), part))


def _restore() -> None:
    global _synced
    _synced = None
    _builders.stop()
    adapters.release(_host_patches)
    while _patched:
        remove(_patched.pop())


def _return_to_stock() -> None:
    _restore()
    with contextlib.suppress(Exception):  # `sync` has reported it
        _let_host_follow()


def _let_host_follow() -> None:
    for model in _all_models():
        host.follow(model)


def _load_spandrel_model(load_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An upscaler or face restorer. Given no device, it is an ESRGAN that the host is about to move."""
    descriptor = load_model(*args, **kwargs)
    with lock:
        device = torch.device(kwargs.get("device") or getattr(devices, "device_esrgan", devices.device))
        _spandrel_models[descriptor.model] = device
        if _synced and _synced[0].enabled:  # not `sync`, since a generation may be under way
            try:
                _patch(descriptor.model, *_synced)
            except Exception as error:
                del _spandrel_models[descriptor.model]
                _report_failure(error)
    return descriptor


def _without_copies(reader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with state_dict.without_copies():
        return reader(*args, **kwargs)
