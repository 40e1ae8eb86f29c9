"""Show a long decode in the WebUI's bar, and stop it at Interrupt.

An error would cost the job's earlier pictures. So a stopped VAE gives a flat picture, which is then taken out.
"""

import functools
import threading
import time
from typing import Any

import numpy as np
from modules import shared

from .. import runner

LONG, PAUSE = 1.0, 0.5
"""In seconds. Calls of the VAE with less than a pause between them count as one, as those for a batch do."""


class Progress:
    def __init__(self) -> None:
        self._job: tuple[int, Any] | None = None
        self._may_stop = self._has_stopped = self._was_interrupted = False
        self._began = self._last_time = 0.0
        self._last_done = 1.0

    def begin_batch(self, p: Any, vae: Any) -> None:
        self._job, self._has_stopped, self._last_time = _job(), False, 0.0
        # That option would save the flat picture.
        self._may_stop = not (getattr(p, "enable_hr", False) and shared.opts.data.get("save_images_before_highres_fix"))
        for name, verb in (("decoder", "Decoding"), ("encoder", "Encoding")):
            if (part := getattr(vae, name, None)) is not None:
                runner.state_of(part).progress = functools.partial(self._advance, verb)

    def end_batch(self, p: Any, pictures: list[Any]) -> None:
        """The host finds each picture's prompt and seed by its place. For a grid it needs one, so none is deleted."""
        self._job = None
        if self._has_stopped:
            is_flat = [np.ptp(np.asarray(picture)) == 0 for picture in pictures]
            order = sorted(range(len(pictures)), key=is_flat.__getitem__)
            pictures[:] = [pictures[i] for i in order if not is_flat[i]]
            for name in ("prompts", "negative_prompts", "seeds", "subseeds"):
                if len(values := getattr(p, name, ())) == len(order):
                    setattr(p, name, [values[i] for i in order])

    def _advance(self, verb: str, done: float) -> None:
        if self._job != _job():  # a live preview, or an extension's own use of the VAE
            return
        now, state = time.monotonic(), shared.state
        is_interrupted = state.interrupted or state.skipped
        if done <= self._last_done and now - self._last_time > PAUSE:
            self._began, self._was_interrupted = now, is_interrupted  # an interrupted sampler's picture is still shown
        self._last_time, self._last_done, is_long = now, done, now - self._began >= LONG
        self._has_stopped |= is_long and self._may_stop and is_interrupted and not self._was_interrupted
        if is_long:
            state.textinfo = None if done == 1 or self._has_stopped else f"{verb} {done:.0%}"
        if self._has_stopped:
            raise runner.GiveUp


def _job() -> tuple[int, Any]:
    return threading.get_ident(), shared.state.time_start
