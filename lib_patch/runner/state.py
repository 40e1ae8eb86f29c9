"""What the runner keeps about a model between calls. It is not stored on the model, which may be pickled or copied."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import nn

from .checks import fingerprint
from .report import Run


@dataclass
class State:
    """The state of one encoder, decoder or upscaler."""

    progress: Callable[[float], object] | None = None
    """`Options.progress` for the calls of a patched model, whose caller cannot pass options."""
    make_room: Callable[[float], object] | None = None
    """`Options.make_room` for the same calls."""
    last_run: Run | None = None
    has_gained: bool = False
    """Whether the last recorded call gained by it."""
    _loss: tuple[Hashable, Run] | None = None

    def note_loss(self, model: nn.Module, device: torch.device, dtype: torch.dtype, run: Run) -> None:
        """Remember that the model does not gain from a record, and the report that its later calls get."""
        self._loss = fingerprint(model, device, dtype), run

    def known_loss(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> Run | None:
        """Return that report, unless the model has changed since in a way that deserves another try."""
        return self._loss[1] if self._loss and self._loss[0] == fingerprint(model, device, dtype) else None


_states: "weakref.WeakKeyDictionary[nn.Module, State]" = weakref.WeakKeyDictionary()


def state_of(model: nn.Module) -> State:
    """Return the model's state, which lives as long as the model does."""
    return _states.setdefault(model, State())


def last_run(model: nn.Module) -> Run | None:
    """Return how the last call of an encoder or a decoder went, or None if none has come to the runner."""
    return state_of(model).last_run
