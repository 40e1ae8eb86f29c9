"""Split a call's arguments into tensors, which a replay copies in, and a signature, which must be the same."""

import copy
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .refusal import Refusal

VALUES = frozenset({type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device})
"""The types whose equal instances can stand for each other."""
_ALIGNMENT = 256  # cuBLAS and cuDNN choose their kernels by it
_DEEPEST = 8


class Write(NamedTuple):
    """What a call did to one of its dicts or lists, as a fork's UNet does to its options."""

    container: int
    entries: dict[Any, Any]
    length: int


class Arguments:
    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], unread: Collection[str]) -> None:
        """`unread` are keys whose values known code only hands on, so that they may differ from call to call."""
        self.args, self.kwargs, self._unread = args, kwargs, unread
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []
        """Those of no plain type. The signature has their ids, so a guard must see to it that they stay the same."""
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
        """A copy that has these tensors in place of its own."""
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
        """A copy of each dict and list, for `writes_since`."""
        return [container.copy() for container in self._containers]

    def writes_since(self, contents: list[Any]) -> list[Write]:
        """A call may set a dict's entries to plain values, and pop a list's last items."""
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
        for index, entries, length in writes:
            if type(container := self._containers[index]) is dict:
                container.update({k: v.copy() if type(v) is list else v for k, v in entries.items()})
            else:
                del container[length:]


def is_value(thing: object) -> bool:
    """Whether it is a number, a string or the like, or a flat tuple or list of those."""
    return type(thing) in VALUES or (isinstance(thing, tuple | list) and VALUES.issuperset(map(type, thing)))


def place_for(x: Tensor) -> Tensor:
    """An empty tensor with the signature of `x`, which may be written to in inference mode and outside it."""
    if any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True)) or x.is_neg():
        raise Refusal("one of its arguments is an expanded or negated view")
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    with torch.inference_mode(False):
        memory = torch.empty(_offset_of(x) + span, dtype=x.dtype, device=x.device)
        return memory.as_strided(x.shape, x.stride(), _offset_of(x))


def _offset_of(x: Tensor) -> int:
    """In elements, past an aligned address. A timestep is a slice of the schedule, and no product reads it."""
    offset = int(x.storage_offset())
    return offset % (_ALIGNMENT // x.element_size()) if offset and x.dim() > 1 else 0
