"""Split a call's arguments into tensors and a signature.

A replay copies the tensors into the graph's inputs. The signature is everything else, and must equal that of the
captured call.
"""

import copy
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .refusal import Refusal

VALUES = frozenset({type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device})
"""Two equal instances of any of these types can stand for each other."""
_ALIGNMENT = 256  # cuBLAS and cuDNN choose their kernels by it
_DEEPEST = 8


class Write(NamedTuple):
    """A change that a call made to a dict or list among its arguments, as a fork's UNet does to its options."""

    container: int
    entries: dict[Any, Any]
    length: int


class Arguments:
    """The arguments of one call, with their `tensors` and their `signature`."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], unread: Collection[str]) -> None:
        """`unread` has the keys whose values known code only hands on, so that they may differ from call to call."""
        self.args, self.kwargs, self._unread = args, kwargs, unread
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []
        """These arguments have no plain type. The signature has only their ids, so a guard must watch them."""
        self._containers: list[Any] = []
        self.signature = [self._signature_of(value, _DEEPEST) for value in (*args, kwargs or None)]

    def _signature_of(self, value: Any, depth: int) -> object:
        kind: Any = type(value)
        if kind is Tensor:
            if not value.is_cuda:
                raise Refusal("one of its arguments is not on the card")
            self.tensors.append(value)
            return value.shape, value.stride(), value.dtype, value.device, value.is_neg(), _offset_of(value)
        if kind in VALUES:
            return kind, value
        if not depth or isinstance(value, Tensor):
            raise Refusal(f"it is given a {kind.__name__} that FastNorm cannot copy")
        if kind is list or kind is dict:
            self._containers.append(value)
        if kind is tuple or kind is list:
            return kind, *[self._signature_of(item, depth - 1) for item in value]
        if kind is dict:
            return kind, *[(k, k in self._unread or self._signature_of(v, depth - 1)) for k, v in value.items()]
        self.objects.append(value)
        return id(value)

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Arguments":
        """Return a copy of the arguments that has the given tensors in place of the original tensors."""
        args, kwargs = self._copy((tuple(self.args), self.kwargs), iter(tensors))
        return Arguments(args, kwargs, self._unread)

    def _copy(self, value: Any, tensors: Iterator[Tensor]) -> Any:
        kind = type(value)
        if kind is tuple or kind is list:
            return kind([self._copy(item, tensors) for item in value])
        if kind is dict:
            return {k: v if k in self._unread else self._copy(v, tensors) for k, v in value.items()}
        return next(tensors) if kind is Tensor else value

    def contents(self) -> list[Any]:
        """Return a copy of each dict and list, for `writes_since`."""
        return [container.copy() for container in self._containers]

    def writes_since(self, contents: list[Any]) -> list[Write]:
        """Return what a call has changed since `contents` was taken.

        A call may set a dict's entries to plain values, and pop a list's last items. Any other change is refused.
        """
        writes = []
        for index, (now, before) in enumerate(zip(self._containers, contents, strict=True)):
            if type(now) is dict:
                entries = {k: v for k, v in now.items() if k not in before or v is not before[k]}
                is_plain = before.keys() <= now.keys() and all(map(is_value, entries.values()))
            else:
                entries, is_plain = {}, len(now) <= len(before) and all(map(operator.is_, now, before))
            if not is_plain:
                raise Refusal("it changes its arguments")
            if entries or len(now) != len(before):
                writes.append(Write(index, copy.deepcopy(entries), len(now)))
        return writes

    def repeat(self, writes: list[Write]) -> None:
        """Make the changes that the captured call made to its own dicts and lists."""
        for index, entries, length in writes:
            if type(container := self._containers[index]) is dict:
                container.update({k: v.copy() if type(v) is list else v for k, v in entries.items()})
            else:
                del container[length:]


def is_value(thing: object) -> bool:
    """Return whether the object is a number, a string or the like, or a flat tuple or list of such values."""
    return type(thing) in VALUES or (isinstance(thing, tuple | list) and VALUES.issuperset(map(type, thing)))


def place_for(x: Tensor) -> Tensor:
    """Return an empty tensor with the signature of `x`, which may be written to in inference mode and outside it."""
    if any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True)) or x.is_neg():
        raise Refusal("one of its arguments is an expanded or negated view")
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    with torch.inference_mode(False):
        memory = torch.empty(_offset_of(x) + span, dtype=x.dtype, device=x.device)
        return memory.as_strided(x.shape, x.stride(), _offset_of(x))


def _offset_of(x: Tensor) -> int:
    """Return how many elements `x` starts past an aligned address.

    A vector counts as aligned: a timestep is a slice of the schedule, and no matrix product reads it.
    """
    offset = int(x.storage_offset())
    return offset % (_ALIGNMENT // x.element_size()) if offset and x.dim() > 1 else 0
