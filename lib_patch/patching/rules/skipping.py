"""Small layers whose call a fused block leaves out. `edits.may_fuse` has checked that their code is torch's."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ...runtime import torch_compat
from .. import edits


def steps_of(sequence: Any) -> Iterable[Any]:
    """The layers of an `nn.Sequential`, and of nothing else."""
    return torch_compat.children(sequence).values() if edits.is_exactly(sequence, nn.Sequential) else ()


def is_idle(dropout: Any) -> bool:
    return type(dropout) is nn.Dropout and not dropout.training and torch_compat.is_unwatched(dropout)
