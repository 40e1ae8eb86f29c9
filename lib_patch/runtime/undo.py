"""Change other people's classes, functions and options in a way that can be undone."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class UndoLog:
    """A list of steps that take changes back. `undo` runs the latest first."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def record(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def undo(self) -> None:
        while self._steps:
            self._steps.pop()()

    def replace(self, target: object, name: str, value: object) -> None:
        """Set an attribute. Undoing restores the old value, unless someone else has replaced ours since."""
        previous = vars(target).get(name, _ABSENT)

        def put_back() -> None:
            if vars(target).get(name, _ABSENT) is not value:
                return  # someone else's patch now
            if previous is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, previous)

        self.record(put_back)
        setattr(target, name, value)

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Route calls of `target.name` through `wrapper(original, *args, **kwargs)`."""
        original = getattr(target, name)
        active = True

        @functools.wraps(original)
        def wrapped(*args: object, **kwargs: object) -> object:
            return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

        def switch_off() -> None:  # whoever wraps it after us keeps our function in their chain
            nonlocal active
            active = False

        self.record(switch_off)
        self.replace(target, name, wrapped)
