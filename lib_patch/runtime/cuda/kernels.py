"""Load a program's CUDA kernels on each card where they pass their self-check, and launch them."""

import threading
from collections.abc import Callable

import torch

from .. import torch_compat
from ..notices import one_line
from . import cards, driver, self_check
from .cards import Card
from .errors import CudaError
from .program import THREADS, Program

_loading = threading.Lock()


class Kernels:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.loaded: dict[int, driver.Module] = {}  # by the card's index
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
                        self_check.require_pass(card, self.program.file.stem)
                        self.load_unchecked(card)
                    except Exception as error:
                        self.failures[index] = _explain(error)
        return self.failures.get(index)

    def load_unchecked(self, card: Card) -> None:
        self.loaded[card.index] = self.program.load(card)

    def launcher(self, device: torch.device, launches: driver.Launches) -> Callable[[bytes], None]:
        """Return a function that queues the kernels for a job on torch's current stream.

        If the driver refuses a launch, the kernels are not used on that card again.

        Torch reuses memory in stream order, so the caller may free its tensors before the kernels have run.
        """
        index = cards.index_of(device)
        queue = self.loaded[index].launcher(launches, THREADS, torch_compat.stream_reader(index))

        def launch(job: bytes) -> None:
            try:
                queue(job)
            except CudaError as error:
                self.failures[index] = _explain(error)
                raise

        return launch


def _explain(error: Exception) -> str:
    return f"the CUDA kernel is unavailable ({one_line(error)})"
