"""Keep the host's models in step with FastNorm's settings, through one idempotent `sync`."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from modules import call_queue, devices, modelloader, sd_models, shared
from torch import nn

from ..adapters import stylegan
from ..ops.convolution import packs
from ..patching import report
from ..patching.builders import Builders
from ..patching.edits import Options, known_parts
from ..patching.rules import channels_last
from ..patching.walk import fingerprint, patch, remove
from ..runtime import notices
from ..runtime.undo import UndoLog
from . import fp16_sums, graph_memory, hosts, settings
from .hosts import half_mode
from .hosts.places import locate
from .last_decode import LastDecode
from .overrides import Overrides
from .progress import Progress
from .settings import Settings
from .upscaling.models import Upscaling

UPDATE = "update"  # a topic of notices


class Session:
    """All that FastNorm has done to a running WebUI, from the loading of its scripts to their unloading."""

    def __init__(self) -> None:
        self.host = hosts.detect()
        self.lock = threading.RLock()
        """This lock is held while the models change."""
        self.last_decode = LastDecode()
        self.progress = Progress()
        self.overrides = Overrides()
        self.upscaling = Upscaling(self.host, self.chosen)
        self.host_patches, self._half_mode, self._unet_hooks = UndoLog(), UndoLog(), UndoLog()
        self.wants_half_mode = False
        """Whether the flag or the setting asks for half mode. Only the host knows whether half mode is on."""
        self._builders = Builders(_report_failure, (getattr(*place) for place in locate(self.host.control_models)))
        self._synced: tuple[Settings, bool] | None = None
        self._tried: tuple[Settings, bool] | None = None  # the same, but also if patching failed
        self._on_trial: Settings | None = None
        self._state: object = None
        self._patched: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # AnimateDiff takes its layers out after use
        self._upscalers: weakref.WeakKeyDictionary[nn.Module, torch.device] = weakref.WeakKeyDictionary()

    def load(self) -> None:
        current_model()  # raises in a host that keeps its model elsewhere, before anything is changed
        with self.lock:
            self.unload()
            self.host.vouch_for_wrappers()
            graph_memory.install(self.host, self.host_patches)
            if hasattr(modelloader, "load_spandrel_model"):
                self.host_patches.wrap(modelloader, "load_spandrel_model", self._load_upscaler)
            self.sync()  # after Reload UI there is a model already, and no callback for it

    def unload(self) -> None:
        with self.lock:
            self.host_patches.undo()
            self._half_mode.undo()
            self.wants_half_mode = False
            self._return_to_stock()

    def sync(self, wanted: tuple[Settings, bool] | None = None) -> Settings:
        """Bring every loaded model to the settings, and return the settings now in effect."""
        with self.lock:
            self._tried = wanted = wanted or self._wanted()
            chosen = wanted[0]
            try:
                self._choose_precision(chosen)
                if self._synced is None or _for_layers(*wanted) != _for_layers(*self._synced):
                    self._restore()
                    if chosen.enabled:
                        self._builders.start(_options(*wanted, devices.device), vae=chosen.vae)
                        stylegan.hold(self)
                self.host.choose_attention(chosen.enabled and chosen.attention, self._unets())
                self._choose_sums(chosen)
                self._patch_what_has_changed(*wanted)
                self._let_host_follow()
            except Exception as error:
                self._return_to_stock()
                _report_failure(error)
                return self._in_effect(dataclasses.replace(chosen, enabled=False))
            self._synced = wanted
            notices.post("patching", None)
            return self._in_effect(chosen)

    def sync_after_loading(self) -> None:
        """Patch a newly loaded model. A picture that loads a refiner or a hires checkpoint keeps its settings."""
        self.sync(self._tried if shared.state.job else None)

    def coverage(self) -> list[report.Row]:
        """Return how many layers each rule took, in the parts of the current model that FastNorm is on for."""
        parts = self.host.parts(current_model()).values()
        return report.coverage(*(part for part in parts if part is not None and part in self._patched))

    def chosen(self) -> Settings:
        """Return the stored settings, with the running job's overrides in their place."""
        return dataclasses.replace(settings.read(), **self.overrides.in_effect())

    def half_mode_flag(self) -> str | None:
        """Return the flag, if any, that keeps half mode on whatever the setting says."""
        if not self.host.is_in_half_mode():
            return None
        if half_mode.flag_is_given():
            return "--force-fp16"
        return None if self.wants_half_mode else self.host.own_half_mode_flag()

    def is_behind(self) -> bool:
        """Return whether changed settings are waiting for the next generation."""
        return self._wanted() != self._tried or self.host.attention_is_behind()

    def sync_if_idle(self) -> None:
        """Catch up with changed settings, unless a job is running: the next generation does it then."""
        if self.is_behind() and call_queue.queue_lock.acquire(blocking=False):
            try:
                self.sync()
            finally:
                call_queue.queue_lock.release()

    @contextlib.contextmanager
    def trials(self) -> Iterator[Callable[[Settings], None]]:
        """Yield a function that puts other settings in effect, until the end. The stored ones are never touched."""

        def switch_to(trial: Settings) -> None:
            self._on_trial = trial
            if self.sync().enabled != trial.enabled:
                raise notices.Explained(notices.standing()["patching"])

        try:
            yield switch_to
        finally:
            self._on_trial = None
            self.sync()

    def _choose_precision(self, chosen: Settings) -> None:
        """Enter or leave half mode. It does not depend on "Use FastNorm", so that on and off compare like with like."""
        by_flag = half_mode.flag_is_given()
        if (by_flag or chosen.half_mode) == self.wants_half_mode:
            return
        self.wants_half_mode = by_flag or chosen.half_mode
        self._half_mode.undo()
        if not self.wants_half_mode:
            notices.post(half_mode.TOPIC, None)
        elif other := self.host.full_precision_flags():
            notices.post(half_mode.TOPIC, f"{half_mode.name()} conflicts with {other}, and is ignored.")
        else:
            self.host.enter_half_mode(self._half_mode)

    def _in_effect(self, chosen: Settings) -> Settings:
        return dataclasses.replace(
            chosen,
            fp16_sums=chosen.fp16_sums and fp16_sums.TOPIC not in notices.standing(),
            half_mode=self.wants_half_mode and self.host.is_in_half_mode(),
        )

    def _choose_sums(self, chosen: Settings) -> None:
        self._unet_hooks.undo()
        wanted = chosen.enabled and chosen.fp16_sums
        reason = fp16_sums.obstacle(devices.device) if wanted else None
        notices.post(fp16_sums.TOPIC, reason and f"the less exact sums stay off, as {reason}.")
        for unet in self._unets() if wanted and not reason else ():
            fp16_sums.turn_on(unet, self._unet_hooks)

    def _wanted(self) -> tuple[Settings, bool]:
        """Return the settings, and whether layers may be fused.

        They may not under `lora_functional`, which adds to a layer's result before the next layer.
        """
        return self._on_trial or self.chosen(), not shared.opts.data.get("lora_functional")

    def _all_parts(self) -> list[tuple[str, nn.Module]]:
        parts = [item for model in _all_models() for item in self.host.parts(model).items()]
        return [(name, part) for name, part in parts if part is not None] + [("upscaler", m) for m in self._upscalers]

    def _unets(self) -> list[nn.Module]:
        return [part for name, part in self._all_parts() if name == "unet"]

    def _patch_what_has_changed(self, chosen: Settings, fuse: bool) -> None:
        def state() -> object:
            return (
                chosen,
                fuse,
                id(current_model()),
                getattr(devices, "fp8", False),
                [fingerprint(part) for _, part in parts],
            )

        parts = [item for item in self._all_parts() if chosen.enabled and (item[0] != "vae" or chosen.vae)]
        packs.try_again()
        if self._synced is None or state() != self._state:
            for name, part in parts:
                self._patch(part, chosen, fuse or name == "vae")  # a record holds the LoRAs' calls too
            report.tell(self.coverage())
            self._state = state()

    def _patch(self, part: nn.Module, chosen: Settings, fuse: bool) -> None:
        self._patched.update(part.modules())
        device = self._upscalers.get(part, devices.device)
        patch(
            part, _options(chosen, fuse, device), known_parts(part) if uses_channels_last(chosen, part, device) else ()
        )

    def _restore(self) -> None:
        self._synced = None
        self._builders.stop()
        for holder in (self, *self._upscalers):  # a host may cache an upscaler
            stylegan.release(holder)
        self._unet_hooks.undo()
        remove(nn.ModuleList(self._patched))
        self._patched.clear()

    def _return_to_stock(self) -> None:
        self._restore()
        with contextlib.suppress(Exception):  # `sync` has reported it
            self.host.choose_attention(False, self._unets())
            self._let_host_follow()

    def _let_host_follow(self) -> None:
        for model in _all_models():
            self.host.follow(model)

    def _load_upscaler(self, load_model: Callable[..., Any], *args: object, **kwargs: Any) -> Any:
        """Load and patch an upscaler or a face restorer.

        An ESRGAN comes with no device, or in some hosts with "cpu", and is moved afterwards.
        """
        descriptor = load_model(*args, **kwargs)
        with self.lock:
            given = None if known_parts(descriptor.model) else kwargs.get("device")
            device = torch.device(given or getattr(devices, "device_esrgan", devices.device))
            self._upscalers[descriptor.model] = device
            if self._synced and self._synced[0].enabled:  # not `sync`, since a generation may be under way
                try:
                    self._patch(descriptor.model, *self._synced)
                except Exception as error:
                    del self._upscalers[descriptor.model]
                    _report_failure(error)
        return descriptor


def current_model() -> Any:
    return sd_models.model_data.sd_model  # reading shared.sd_model would load one


def uses_channels_last(chosen: Settings, part: nn.Module, device: torch.device) -> bool:
    if chosen.channels_last == "off" or not known_parts(part):
        return False
    return chosen.channels_last == "on" or channels_last.pays_for(part, device)


def _options(chosen: Settings, fuse: bool, device: torch.device) -> Options:
    """Return the options for a part that will run on `device`. Under --medvram the part waits on the CPU until then."""
    on_cpu = device.type == "cpu"
    return Options(
        backend=chosen.backend,
        fuse=fuse,
        pack=on_cpu and chosen.pack and not getattr(devices, "fp8", False),  # FP8 is chosen to save memory
        on_cpu=on_cpu,
        any_size=True,
        low_memory={"on": True, "off": False}.get(chosen.low_memory),
        replay={"on": True, "off": False}.get(chosen.replay),
        cudnn_attention=chosen.cudnn_attention,
    )


def _for_layers(chosen: Settings, fuse: bool) -> tuple[object, ...]:
    """Return the settings whose change means patching stock layers again, which discards a CPU's packed weights."""
    return chosen.enabled, chosen.vae, chosen.backend, chosen.channels_last, chosen.pack, fuse


def _all_models() -> list[Any]:
    """Return the current checkpoint and the cached ones, to which the host switches with no callback."""
    current, cached = current_model(), getattr(sd_models.model_data, "loaded_sd_models", ())
    return [current, *(model for model in cached if model is not current)]


def _report_failure(error: Exception) -> None:
    notices.post("patching", f"patching failed, so the model stays stock ({notices.one_line(error)}).")
