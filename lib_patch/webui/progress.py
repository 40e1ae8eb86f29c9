"""Show a long decode in the WebUI's progress bar, and stop the decode at Interrupt.

An error would cost the job's earlier pictures. So a stopped VAE gives a flat picture, which is then taken out.
"""

import functools
import threading
import time

import numpy as np
from modules import shared
from torch import Tensor, nn

from .. import runner
from .protocols import Request

LONG, PAUSE = 1.0, 0.5
"""A decode is shown after LONG seconds. Calls of the VAE within PAUSE seconds of each other count as one decode."""


class Progress:
    def __init__(self) -> None:
        self._job: tuple[int, object] | None = None
        self._may_stop = self._has_stopped = self._was_interrupted = False
        self._began = self._last_time = 0.0
        self._last_done = 1.0

    def begin_batch(self, p: Request, vae: nn.Module | None) -> None:
        self._job, self._has_stopped, self._last_time = _job(), False, 0.0
        # That option would save the flat picture.
        self._may_stop = not (getattr(p, "enable_hr", False) and shared.opts.data.get("save_images_before_highres_fix"))
        for name, verb in (("decoder", "Decoding"), ("encoder", "Encoding")):
            if (part := getattr(vae, name, None)) is not None:
                runner.state_of(part).progress = functools.partial(self._advance, verb)

    def end_batch(self, p: Request, pictures: list[Tensor]) -> None:
        """Take out the flat pictures of a stopped decode.

        The host finds each picture's prompt and seed by position, and needs one prompt for a grid. So the prompts and
        seeds of flat pictures move to the end, and are not deleted.
        """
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


def _job() -> tuple[int, object]:
    return threading.get_ident(), shared.state.time_start
