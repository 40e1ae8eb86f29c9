"""Report one rising share of the work for a whole call, although its graph may be computed in several parts."""

import contextlib
import time
from collections.abc import Callable

from .errors import GiveUp

PAUSE = 0.25
"""The seconds between two reports while no work is being done, as when a long video is recorded and planned."""


class Progress:
    def __init__(self, tell: Callable[[float], object] | None) -> None:
        self._tell, self._done, self._parts, self._told_at = tell, 0.0, 0, time.monotonic()

    def part(self, is_final: bool) -> Callable[[float], None]:
        """Return the function to which the next part reports its own share.

        Nobody knows how much follows a part that is not final. The first gets a tenth, and each further one less.
        """
        first, tell, self._parts = self._done, self._tell, self._parts + 1
        rest = (1 - first) / (1 if is_final else 9 + self._parts)

        def report(share: float) -> None:
            if tell:
                self._done = 1.0 if is_final and share == 1 else max(self._done, first + rest * share)
                tell(self._done)

        return report

    def tick(self) -> None:
        """Repeat the last report now and then, so that the bar shows and Interrupt is noticed."""
        if self._tell and time.monotonic() - self._told_at > PAUSE:
            self._told_at = time.monotonic()
            with contextlib.suppress(GiveUp):  # which comes again at the first step of the work
                self._tell(self._done)

    def end(self) -> None:
        if self._done < 1:
            with contextlib.suppress(GiveUp):
                self.part(is_final=True)(1.0)
