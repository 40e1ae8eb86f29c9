"""Keep on the card the constants that a call makes on the CPU, such as the frequencies of a timestep's embedding.

A capture forbids a copy from the CPU. So a usual run notes each such copy, and the capture is given the noted tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .refusal import Refusal

_LARGEST = 2**14  # elements


class Uploads(TorchFunctionMode):
    """A mode that notes uploads. Enter it around a usual run, then call `rewind`, and enter it around the capture."""

    def __init__(self) -> None:
        super().__init__()
        self._noted: list[tuple[Tensor, Tensor]] = []
        """Each pair is the source and the result of one `to` of a tensor on the CPU."""
        self._pending: list[tuple[Tensor, Tensor]] | None = None
        self._has_missed_one = False

    def rewind(self) -> list[Tensor]:
        """Return the constants, which must live as long as the graph."""
        if self._has_missed_one:
            raise Refusal("it copies a large tensor to the card at each step")
        self._pending = self._noted[::-1]
        return [result for _, result in self._noted]

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if getattr(function, "__name__", None) not in ("to", "cuda") or not args[0].is_cpu:
            return function(*args, **kwargs or {})
        if self._pending is not None:
            if not (self._pending and torch.equal(self._pending[-1][0], args[0])):
                raise Refusal("it copies other numbers to the card at each step")
            return self._pending.pop()[1].clone()
        result = function(*args, **kwargs or {})
        if result.numel() <= _LARGEST:
            self._noted.append((args[0].clone(), result.clone()))
        else:
            self._has_missed_one = True
        return result
