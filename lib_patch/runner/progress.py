"""Carry an error from a caller's `progress` function past the code that would take it for a fault and try again."""

import functools
from collections.abc import Callable

from ..record import GiveUp


class Stopped(BaseException):
    """Its one argument is the error that `progress` raised."""


def guarded(progress: Callable[[float], object] | None) -> Callable[[float], None] | None:
    return progress and functools.partial(_tell, progress)


def _tell(progress: Callable[[float], object], done: float) -> None:
    try:
        progress(done)
    except GiveUp:
        raise
    except BaseException as error:
        raise Stopped(error) from None
