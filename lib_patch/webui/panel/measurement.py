"""Run the job behind "Measure on this machine".

The job has the host make a one-step picture. It compares the settings when the picture reaches the UNet, and again at
the VAE. So on every host the model is loaded, placed, cast and fed just as for a real picture.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from modules import call_queue, devices, processing, scripts, shared
from torch import Tensor, nn

from ... import runner
from ...patching.rules import widening
from ...runtime import notices
from ...runtime.undo import UndoLog
from .. import settings, status
from ..hosts.places import module_at
from ..session import Session, uses_channels_last
from ..settings import Settings
from . import advice, choice, comparison, precision

SIZES = (128, 256, 512, 768, 1024)
_TITLES = ("UNet step", "VAE decode")


class _Stopped(Exception):
    pass


def _chosen_checkpoint() -> str:
    """Return the chosen checkpoint's name without its hash, which the host adds when it likes."""
    return str(shared.opts.data.get("sd_model_checkpoint")).rsplit(" [", 1)[0]


class Measurement:
    def __init__(self, session: Session, size: int) -> None:
        self._session, self._size = session, size
        self._phase, self._message, self._progress = "waiting", "Waiting for the WebUI to finish its job", 0.0
        self._lock = threading.Lock()
        self._model: str | None = None
        self._chosen, self._checkpoint = settings.read(), _chosen_checkpoint()
        self._was_applied = False
        self._tried: dict[str, Settings] = {}
        self._entries: dict[str, list[comparison.Entry]] = {}
        self.recommendation: choice.Recommendation | None = None
        self.overview_before: dict[str, Any] = {}
        """The upper half of the panel as it stood when the measurement's turn came."""
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def is_running(self) -> bool:
        return self._phase in ("running", "stopping")

    def is_over(self) -> bool:
        return self._phase in ("done", "stopped", "failed")

    def apply(self) -> dict[str, Any]:
        """Store the recommended settings, and return the ones that differ from the measured. This is idempotent."""
        wanted = self.recommendation and self.recommendation.settings
        if not wanted or (change := self._change_since()):
            raise notices.Explained(change if wanted else "there is nothing to apply")
        settings.store(wanted)
        self._was_applied = True
        return settings.changes(self._chosen, wanted)

    def _is_applied(self) -> bool:
        return self._was_applied and self.recommendation is not None and settings.read() == self.recommendation.settings

    def _change_since(self) -> str | None:
        """Return why the verdict no longer holds, or None if it does."""
        if _chosen_checkpoint() != self._checkpoint:
            return "another checkpoint has been chosen since"
        return None if settings.read() == self._chosen or self._is_applied() else "your settings have changed since"

    def stop(self) -> None:
        """Stop the measurement. A waiting measurement cannot leave the host's queue, but gives up its turn."""
        with self._lock:
            if self._phase == "waiting":
                self._phase, self._message = "stopped", "Stopped"
            elif self._phase == "running":
                self._phase, self._message = "stopping", "Stopping"

    def report(self) -> dict[str, Any]:
        change, is_applied = self._change_since(), self._is_applied()
        advised = None if change else self.recommendation
        return {
            "phase": self._phase,
            "message": self._message,
            "progress": self._progress,
            "model": self._model,
            "size": self._size,
            "results": [comparison.summary(*result) for result in list(self._entries.items())],
            "settings": settings.describe(self._chosen),
            "change_since": change,
            "recommendation": advised and advised.verdict(self._chosen, is_applied=is_applied),
            "can_apply": bool(advised and advised.settings) and not is_applied,
        }

    def _work(self) -> None:
        with call_queue.queue_lock:
            try:
                self._session.sync()
                self.overview_before = advice.overview(status.report(self._session), self._session)
                with self._lock:
                    if self.is_over():
                        return
                    self._phase, self._message = "running", "Getting the model ready"
                self._generate()
                steps, decodes = (self._entries.get(title, []) for title in _TITLES)
                if not steps:
                    raise notices.Explained("the WebUI did not call the UNet")
                for_half_mode = self._try_half_mode()
                self.recommendation = choice.recommend(self._chosen, self._tried, steps, decodes, for_half_mode)
                ending = "done", "Done"
            except _Stopped:
                ending = "stopped", "Stopped"
            except Exception as error:
                ending = "failed", f"The measurement failed ({notices.one_line(error)})."
            with self._lock:
                self._phase, self._message = ending

    def _try_half_mode(self) -> str | None:
        """Return how to get half mode on a CPU, where that takes a restart, if flags keep it off and it is faster."""
        host = self._session.host
        flags = host.full_precision_flags()
        if not (flags and devices.device.type == "cpu" and host.has_half_mode_on_a_cpu()):
            return None
        with self._lock:
            self._check()
            self._message = precision.TITLE
        self._entries[precision.TITLE] = full, half = precision.race()
        return choice.for_half_mode(full, half, advice.way_to_half_mode(flags))

    def _generate(self) -> None:
        with contextlib.ExitStack() as cleanup:
            shared.state.begin("FastNorm")
            cleanup.callback(shared.state.end)
            if progress_bar := getattr(shared, "total_tqdm", None):
                cleanup.callback(progress_bar.clear)
            cleanup.callback(notices.post, runner.CHECK, notices.standing().get(runner.CHECK))  # of the user's picture
            log = UndoLog()
            cleanup.callback(log.undo)
            if hasattr(shared.cmd_opts, "no_prompt_history"):
                log.replace(shared.cmd_opts, "no_prompt_history", True)  # or this would become the "last generation"

            host = self._session.host
            parts = host.parts(sd_model := host.load_model())
            if parts["unet"] is None:
                raise notices.Explained("no model is loaded")
            self._model = status.model_name(sd_model)
            self._chosen, self._checkpoint = settings.read(), _chosen_checkpoint()
            self._session.sync()
            decoder = module_at(parts["vae"], "decoder")
            for title, model in zip(_TITLES, (parts["unet"], decoder), strict=True):
                if model is not None:
                    self._watch(title, model, cleanup)

            request = processing.StableDiffusionProcessingTxt2Img(
                **{"seed": 1, "steps": 1, "sampler_name": "Euler", "width": self._size, "height": self._size},
                **{"restore_faces": False, "tiling": False, "do_not_save_samples": True, "do_not_save_grid": True},
                prompt="a photograph",
                negative_prompt="a painting",  # some hosts skip an empty one
            )
            request.scripts, request.script_args = scripts.ScriptRunner(), ()  # an empty one: reForge fails on None
            cleanup.callback(request.close)
            processing.process_images(request)
            self._check()

    def _watch(self, title: str, model: nn.Module, cleanup: contextlib.ExitStack) -> None:
        def compare(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object) -> Tensor | None:
            if threading.current_thread() is not self._thread:  # a live preview decodes in another
                return None
            hook.remove()
            self._compare(title, model, functools.partial(self._call, title, model, args, kwargs))
            # If the host saw that its VAE overflows, it would convert the VAE to float32 until the next restart.
            return torch.zeros_like(output) if title == _TITLES[1] and isinstance(output, Tensor) else None

        hook = cleanup.enter_context(model.register_forward_hook(compare, with_kwargs=True))
        blocks = [layer for layer in model.modules() if type(layer).__name__ in ("ResBlock", "ResnetBlock2D")]
        # On a CPU, one step can take minutes. A VAE's layers are all called before it computes anything.
        for place in blocks if title == _TITLES[0] else [model]:
            cleanup.enter_context(place.register_forward_pre_hook(self._check))

    def _compare(self, title: str, model: nn.Module, call: Callable[[], Tensor]) -> None:
        def on_progress(share: float, contender: str) -> None:
            with self._lock:
                self._check()
                self._message = f"{title}: {contender}"
                self._progress = (_TITLES.index(title) + share) / len(_TITLES)

        is_channels_last = uses_channels_last(self._chosen, model, devices.device)
        has_off = not (devices.device.type == "cpu" and widening.is_needed(next(model.parameters())))
        tried = choice.contenders(self._chosen, self._session.host, is_channels_last=is_channels_last, has_off=has_off)
        self._tried = self._tried or tried
        with self._session.trials() as switch_to:
            tried = tried if title == _TITLES[0] else choice.for_the_vae(tried)
            self._entries[title] = comparison.run(
                model, call, devices.device, tried, switch_to=switch_to, on_progress=on_progress
            )

    def _call(self, title: str, model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Tensor:
        """Call the model under the contender's own casting.

        Half mode decides the casting, and the host has entered the casting for the user's own settings.
        """
        if title != _TITLES[0] or self._session.host.why_half_mode_is_fixed():
            return model(*args, **kwargs)
        with torch.autocast("cuda", enabled=False), self._session.host.casting():
            return model(*args, **kwargs)

    def _check(self, *_: object) -> None:
        """Raise if the measurement is to stop. The host's own Interrupt and Reload UI stop it too."""
        if self._phase == "stopping" or shared.state.interrupted:
            raise _Stopped
