"""Count what a call would have a card do. What happens inside cuDNN and torch's own kernels is assumed, as marked."""

import collections
import contextlib
import functools
from unittest import mock

import torch
import torch._dynamo  # or einops imports it while operations are being counted
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from lib_patch.ops.registry import OPERATIONS


def size(*tensors):
    return sum(t.numel() * t.element_size() for t in tensors if isinstance(t, torch.Tensor))


def is_channels_last(t):
    return t.stride(1) == 1 and t.shape[1] > 1 and (t.shape[-2:] != (1, 1) or t.stride(-1) > 1)


def order(t):
    return sorted((d for d in range(t.dim()) if t.shape[d] > 1), key=t.stride)


class Traffic(TorchDispatchMode):
    def __init__(self, launches):
        """`launches` is the card's counter."""
        super().__init__()
        self._launches, self._patches = launches, contextlib.ExitStack()
        self.bytes = self.convolution_flops = self.layout_copies = 0
        self.calls = collections.Counter()

    def __enter__(self):
        for operation in OPERATIONS.values():
            self._patches.enter_context(mock.patch.object(operation, "run", functools.partial(self._run, operation)))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def _run(self, operation, backend, tensors, options=()):
        before, y = self._launches.value, type(operation).run(operation, backend, tensors, options)
        assert self._launches.value > before, f"{operation.name} fell back"
        self.calls[f"FastNorm's {operation.name}"] += 1
        self.bytes += size(*tensors, y) + size(tensors[0]) * (self._launches.value - before > 1)  # a second read
        return y

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name, y = function.overloadpacket.__name__, tree_flatten(result)[0][0]
        if getattr(y, "is_cuda", False) and not (function.is_view or "empty" in name or name == "_unsafe_view"):
            self.calls[name] += 1
            self.bytes += self._moved(name, [t for t in tree_flatten(args)[0] if isinstance(t, torch.Tensor)], y)
        return result

    def _moved(self, name, tensors, y):
        if name == "convolution":
            return self._convolution(y, *tensors)
        if name == "gather":  # its operands are broadcast
            return 2 * size(y)
        if name in ("mm", "addmm"):
            return size(*tensors[-2:], y)
        if name == "scaled_dot_product_attention" and y.dim() == 3:  # assumed: the fused kernels refuse it
            return size(*tensors, y) + 8 * y.shape[:2].numel() * tensors[1].shape[1]
        if name == "native_group_norm":  # assumed: two reads and a write
            return 3 * size(y)
        if name in ("clone", "copy_", "_to_copy") and y.dim() == 4 and y.shape[1] > 4:
            self.layout_copies += order(tensors[-1]) != order(y)
        return size(*tensors[name in ("copy_", "zero_") :], y)

    def _convolution(self, y, x, weight, bias=None):
        self.convolution_flops += 2 * y.numel() * weight[0].numel()
        moved, spatial = size(x, weight, y) + 2 * size(y) * (bias is not None), weight.shape[-1] > 1
        if not (is_channels_last(x) or is_channels_last(weight)):
            # It is assumed that cuDNN transposes all three for its tensor cores.
            self.layout_copies += spatial
            return moved + 2 * size(x, weight, y) * spatial
        copied = [t for t in ([x, weight] if spatial else [x]) if not is_channels_last(t)]
        self.layout_copies += sum(t.shape[1] > 4 for t in copied)
        return moved + 2 * size(*copied)


def count(call, launches):
    """A graph counts as one launch. All else is counted in a usual run, as nothing is replayed under a mode."""
    call()
    before = launches.value
    call()
    launched = launches.value - before
    with Traffic(launches) as traffic:
        call()
    return {
        "launches": launched,
        **{name: getattr(traffic, name) for name in ("bytes", "convolution_flops", "layout_copies", "calls")},
    }
