"""A program's kernels on each card where they have passed their self-check."""

import ctypes
import threading
from collections.abc import Sequence

import torch

from ..notices import one_line
from . import cards, driver, self_check
from .cards import Card
from .errors import CudaError
from .program import THREADS, Program

_loading = threading.Lock()


class Kernels:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.loaded: dict[int, tuple[Card, driver.Module]] = {}  # by the card's index
        self.failures: dict[int, str] = {}

    def prepare(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Check and load the kernels for every dtype, in one attempt. Return None, or why they cannot run."""
        try:
            index = cards.index_of(device)
        except Exception as error:  # torch itself has no card
            return _explain(error)
        if index not in self.loaded and index not in self.failures:
            with _loading:
                if index not in self.loaded and index not in self.failures:
                    try:
                        card = cards.find(device)
                        self_check.require_pass(card, self.program)
                        self.load_unchecked(card)
                    except Exception as error:
                        self.failures[index] = _explain(error)
        return self.failures.get(index)

    def load_unchecked(self, card: Card) -> None:
        self.loaded[card.index] = card, self.program.load(card)

    def launch(self, device: torch.device, launches: Sequence[tuple[str, int]], job: ctypes.Structure) -> None:
        """Queue each (kernel, blocks) on torch's current stream. If the driver refuses, the kernels retire.

        Torch reuses memory in stream order, so the caller may free its tensors before the kernels have run.
        """
        card, module = self.loaded[cards.index_of(device)]
        try:
            module.launch(launches, THREADS, job, card.current_stream())
        except CudaError as error:
            self.failures[card.index] = _explain(error)
            raise


def _explain(error: Exception) -> str:
    return f"the CUDA kernel is unavailable ({one_line(error)})"
