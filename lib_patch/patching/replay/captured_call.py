"""Capture one call of a module as a CUDA graph, check the first replay against a usual run, and replay it later."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import notices, torch_compat
from ...runtime.cuda import graphs
from .arguments import VALUES, Arguments, place_for
from .refusal import Refusal
from .uploads import Uploads

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class CapturedCall:
    """One captured call.

    Call `rehearse`, `capture` and `compare` in turn, and then `replay` as often as needed. The graph is retired when
    this object is freed.
    """

    graph: graphs.Graph

    def __init__(self, arguments: Arguments, may_upload: bool) -> None:
        """Copy the arguments now, as the usual run may change them."""
        self._copy: Any = arguments.with_tensors([place_for(x).copy_(x) for x in arguments.tensors])
        self._uploads = Uploads() if may_upload else None

    def rehearse(self, forward: Callable[..., Any], arguments: Arguments) -> Any:
        """Run the call as usual, noting what it uploads, and return the result that the caller will get."""
        with self._uploads or contextlib.nullcontext():
            return forward(*arguments.args, **arguments.kwargs)

    def capture(self, forward: Callable[..., Any]) -> None:
        """Capture the call on the copied arguments, or raise `Refusal` if a replay could not do all that it does."""
        copy, uploads, self._copy, self._uploads = self._copy, self._uploads, None, None
        contents, versions = copy.contents(), [*map(torch_compat.version, copy.tensors)]

        def call() -> list[Tensor]:
            with uploads or contextlib.nullcontext():
                result = forward(*copy.args, **copy.kwargs)
            self._is_one_tensor = type(result) is Tensor
            leaves, self._structure = torch_compat.tree_flatten(result)
            results = _tensors_among(leaves)
            places = {id(result): index for index, result in enumerate(results)}
            self._leaves = [(places[id(leaf)], None) if id(leaf) in places else (None, leaf) for leaf in leaves]
            return results

        self.graph = graphs.capture(copy.tensors[0].device, call, copy.tensors, uploads.rewind() if uploads else ())
        weakref.finalize(self, self.graph.retire).atexit = False
        self._writes = copy.writes_since(contents)
        if versions != [*map(torch_compat.version, copy.tensors)]:
            raise Refusal("it writes to its arguments")
        memories = [torch_compat.memory_of(x) for x in (*copy.tensors, *self.graph.outputs)]
        if len(set(memories)) < len(memories):
            raise Refusal("its results are views of each other or of its arguments")
        if not all(type(leaf) in VALUES for _, leaf in self._leaves):
            raise Refusal("it returns more than tensors")

    def compare(self, usual: object) -> None:
        """Replay on the rehearsal's arguments, which the graph still holds, and raise unless the result is `usual`."""
        expected = _tensors_among(torch_compat.tree_flatten(usual)[0])
        found = self.graph.replay(self.graph.inputs)
        if [*map(_form, found)] != [*map(_form, expected)]:
            raise Refusal("a copy of its result would have another layout")
        if not all(torch.equal(_bits(a), _bits(b)) for a, b in zip(found, expected, strict=True)):
            raise notices.Explained("a replay did not give the bits of the usual run")

    def replay(self, arguments: Arguments) -> Any:
        results = self.graph.replay(arguments.tensors)
        arguments.repeat(self._writes)
        if self._is_one_tensor:
            return results[0]
        leaves = [leaf if index is None else results[index] for index, leaf in self._leaves]
        return torch_compat.tree_unflatten(leaves, self._structure)


def _tensors_among(leaves: list[Any]) -> list[Tensor]:
    """Return the distinct card tensors. A block may return one tensor twice, and its caller may then write to it."""
    return [*{id(leaf): leaf for leaf in leaves if type(leaf) is Tensor and leaf.is_cuda}.values()]


def _form(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.dtype


def _bits(x: Tensor) -> Tensor:
    return x.view(_INTEGERS[x.element_size()])
