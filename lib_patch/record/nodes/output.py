"""The node that puts what was computed where the caller wants it."""

from dataclasses import dataclass

from torch import Tensor

from .graph import Node


@dataclass(eq=False)
class Result:
    """A tensor that an evaluation delivers."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """The strides of stock's tensor, if this is one of the model's results. Having them at once saves a copy."""
    destination: Tensor | None = None
    """The caller's own tensor, if the model has copied the values into one."""


class Output(Node):
    """Writes its input into a `Result`, or into one frame of it. It makes no strip of its own."""

    index: tuple[int | slice, ...] = ()
    """The part of the result that this node fills. The empty index stands for all of it."""

    def __init__(self, source: Node, result: Result) -> None:
        self.result, self.is_row_wise = result, source.by_rows
        self.linear_in = (0,) if result.destination is None else ()  # a caller's tensor gets the true values
        super().__init__([source], source.shape)

    def is_on_device(self) -> bool:
        """Return whether the result takes new memory on the device that computes."""
        return self.result.destination is None and not self.options.to_ram

    def made_apart(self) -> list[Node]:
        return [self] if self.index or self.result.destination is not None else []

    def joins(self) -> bool:
        return False
