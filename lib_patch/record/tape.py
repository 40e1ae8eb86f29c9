"""The state of one recording: the graph, the placeholders that the model holds, and how those get their values."""

import dataclasses
import inspect
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from . import lazy
from .errors import NotLocal
from .evaluation import Evaluator
from .keeper import Keeper
from .lazy import Buffer, Handle, handle_of, own_handle
from .nodes.graph import CHANNELS_LAST, Node, Value, rewrite
from .nodes.output import Output
from .nodes.weights import Weight
from .options import Options
from .outcome import Outcome, Shown

_FEW = 200
"""After so many convolutions a video only repeats itself, so what the model holds is no longer added up."""
_OUR_FOLDERS = str(Path(torch.__file__).parent), str(Path(__file__).parent)


class Tape:
    """What a call's handler uses to extend the graph."""

    def __init__(self, options: Options, outcome: Outcome) -> None:
        self.options, self.outcome, self.keeper = options, outcome, Keeper(options.lasting)
        self.evaluator = Evaluator(options, outcome)
        self.copies: list[Output] = []
        """The copies into `Options.output` that are still to be made."""
        self._placeholders: list[weakref.ref[Tensor]] = []
        self._taken: set[int] | None = None  # see `Buffer.fill`

    def node(self, x: Tensor, axes: int = 0) -> Node:
        """Return the node of a placeholder, or of a copy of a plain tensor. That gets leading axes up to `axes`."""
        if not (handle := handle_of(x)):
            return self._snapshot(x[(None,) * (axes - x.dim())] if 0 < x.dim() < axes else x)
        buffer = handle.buffer
        if buffer.real is not None and buffer.is_stale():
            buffer.update(self._snapshot(buffer.real))
        node = buffer.node
        for move in handle.moves:
            node = move(node)
        return node

    def _snapshot(self, x: Tensor) -> Value:
        """Return a node with a copy of the tensor, since its owner may change it before the graph runs."""
        layout = CHANNELS_LAST.get(x.dim() * self.options.channels_last, torch.preserve_format)
        return Value(x.detach().clone(memory_format=layout))

    @overload
    def hold(self, weight: Tensor) -> Weight: ...
    @overload
    def hold(self, weight: Tensor | None) -> Weight | None: ...
    def hold(self, weight: Tensor | None) -> Weight | None:
        return None if weight is None else self.keeper.hold(weight, self.options.packers.get(id(weight)))

    def new(self, node: Node, meta: Tensor) -> Tensor:
        """Return the placeholder of a result that stock would allocate."""
        return self.view(Handle(Buffer(node, meta, self), meta))

    def view(self, handle: Handle) -> Tensor:
        """Return another placeholder on a buffer that exists."""
        self._placeholders.append(weakref.ref(x := lazy.placeholder(handle)))
        return x

    def convolved(self, source: Tensor, node: Node, meta: Tensor) -> Tensor:
        """Return the placeholder of a convolution's result, and note what that call says about the model."""
        outcome, y = self.outcome, self.new(node, meta)
        outcome.convolutions += 1
        outcome.restarts += not handle_of(source)
        if meta.nbytes > outcome.largest or (meta.nbytes == outcome.largest and outcome.convolutions < _FEW):
            held = {own_handle(x).buffer for x in self.alive()}
            outcome.largest, outcome.stock_bytes = (
                meta.nbytes,
                max(outcome.stock_bytes, sum(b.meta.nbytes for b in held)),
            )
        self.evaluator.progress.tick()
        return y

    def alive(self) -> list[Tensor]:
        """Return the placeholders that somebody still holds."""
        alive = [x for reference in self._placeholders if (x := reference()) is not None and handle_of(x)]
        self._placeholders = [*map(weakref.ref, alive)]
        return alive

    def real(self, thing: Any) -> Any:
        """Return some arguments with stock's tensors in place of the placeholders."""
        if (handle := handle_of(thing)) and handle.buffer.owner is self:
            return self._show(handle, is_asked=True)
        if type(thing) in (list, tuple):
            return type(thing)(map(self.real, thing))
        return {key: self.real(value) for key, value in thing.items()} if type(thing) is dict else thing

    def release(self, x: Tensor, is_asked: bool = True) -> None:
        """Turn that very placeholder into stock's tensor."""
        lazy.become(x, self._show(own_handle(x), is_asked))

    def _show(self, handle: Handle, is_asked: bool) -> Tensor:
        """Return the real tensor for a placeholder, computing it if need be.

        Every view of one buffer shares its memory, as in stock.
        """
        buffer = handle.buffer
        if buffer.real is None:
            if buffer.node.inputs:
                self.compute([buffer.node])
            if buffer.meta.dim() in (4, 4 + is_asked):  # a video that is only kept is taken for a result
                self.outcome.shown.append(
                    Shown(buffer.meta.nbytes, buffer.node.scale != 1, _caller() if is_asked else None)
                )
            self.keeper.watch(buffer.fill(self._taken), buffer)
        return handle.real()

    def compute(self, targets: Collection[Node], is_final: bool = False) -> dict[Node, Value]:
        """Compute the targets and the waiting copies. From then on, the graph goes on from the values."""
        if self.options.is_local and not is_final:
            raise NotLocal("a step that needs a picture's values")
        buffers = list({own_handle(x).buffer: None for x in self.alive()})
        strides = {buffer.node: buffer.meta.stride() for buffer in buffers} if is_final else None
        values = self.evaluator.evaluate([*targets, *self.copies], [buffer.node for buffer in buffers], strides)
        self.copies = []
        if values:
            nodes = rewrite([buffer.node for buffer in buffers], lambda node, _: node, known=values)
            for buffer, node in zip(buffers, nodes, strict=True):
                buffer.node = node
        return values

    def finish(self, results: list[Any], is_final: bool = True) -> Any:
        """Compute all that somebody still holds. The list has the model's result, which this takes out and returns."""
        self.compute([own_handle(x).buffer.node for x in self.alive()], is_final)
        before, self._taken = len(self.outcome.shown), set()
        y = self.real(results.pop()) if handle_of(results[0]) else results.pop()
        del self.outcome.shown[before:]
        for x in self.alive():
            self.release(x, is_asked=False)
        return y

    def leave_strips(self) -> None:
        """Give up running as an upscaler. What has been recorded so far is then computed like any other graph."""
        changes = {"is_local": False, "low_memory": None, "to_ram": False}
        self.options = self.evaluator.options = dataclasses.replace(self.options, **changes)  # type: ignore[arg-type]

    def abandon(self) -> None:
        """Turn whatever was never computed into NaN that takes no memory."""
        for x in self.alive():
            handle = own_handle(x)
            nothing = torch.full((), torch.nan, dtype=handle.meta.dtype, device="cpu").expand(handle.meta.shape)
            lazy.become(x, nothing if handle.buffer.real is None else handle.real())
        self.keeper, self.copies = Keeper(), []


def _caller() -> str | None:
    """Return the file of the code that has called torch."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_OUR_FOLDERS):
        frame = frame.f_back
    return frame.f_code.co_filename if frame else None
