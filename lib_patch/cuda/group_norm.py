"""Launch the CUDA group norm, on cards where it has passed its self-check."""

import threading

import torch
from torch import Tensor

from .. import operands
from ..notices import one_line
from . import cards, driver, self_check
from .cards import Card
from .errors import CudaError
from .group_norm_plan import PROGRAM, THREADS, Job, plan

_loaded: dict[int, tuple[Card, driver.Module]] = {}  # by the card's index
_failures: dict[int, str] = {}
_loading = threading.Lock()


def prepare(device: torch.device, dtype: torch.dtype) -> str | None:
    """Check and load the kernels for every dtype, in one attempt. Return None, or why they cannot run."""
    try:
        index = cards.index_of(device)
    except Exception as error:  # torch itself has no card
        return _explain(error)
    if index not in _loaded and index not in _failures:
        with _loading:
            if index not in _loaded and index not in _failures:
                try:
                    card = cards.find(device)
                    self_check.require_pass(card)
                    _loaded[index] = card, PROGRAM.load(card)
                except Exception as error:
                    _failures[index] = _explain(error)
    return _failures.get(index)


def _explain(error: Exception) -> str:
    return f"the CUDA kernel is unavailable ({one_line(error)})"


def run(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, add: Tensor | None, silu: bool
) -> Tensor:
    """Normalise checked, non-empty arguments on a card that `prepare` has accepted."""
    card, module = _loaded[cards.index_of(x.device)]
    try:
        return launch(card, module, x, num_groups, weight, bias, eps, add, silu)
    except CudaError as error:
        _failures[card.index] = _explain(error)
        raise


def launch(
    card: Card,
    module: driver.Module,
    x: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    add: Tensor | None,
    silu: bool,
) -> Tensor:
    """Torch reuses memory in stream order, so what is made here may be freed before the kernels have run."""
    y, channels_last, readable = operands.output_for(x)
    planned = plan(x.shape, x.dtype, num_groups, channels_last)
    if not readable or x.data_ptr() % planned.pack_bytes:
        x = y.copy_(x)

    job = Job.from_buffer_copy(planned.job)
    job.x, job.y, job.eps, job.silu = x.data_ptr(), y.data_ptr(), eps, silu
    weight, job.weight, job.weight_kind = operands.parameter(weight)
    bias, job.bias, job.bias_kind = operands.parameter(bias)
    add, job.add, job.add_kind = operands.parameter(add)
    if planned.moments_bytes:
        workspace = x.new_empty(planned.moments_bytes + planned.affines_bytes, dtype=torch.uint8)
        job.moments = workspace.data_ptr()
        job.affines = job.moments + planned.moments_bytes
    module.launch(planned.launches, THREADS, job, card.current_stream())
    return y
