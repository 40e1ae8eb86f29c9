"""A weight as a node holds it, and the forms of it that other kinds of convolution need."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


class Weight:
    """A weight or a bias, as it was when the model used it."""

    def __init__(self, tensor: Tensor, used: Tensor, packer: object = None) -> None:
        """`used` is what the model passed to torch: `tensor`, or a moved copy of it."""
        self.tensor, self.packer = tensor.detach(), packer
        self.shape, self._device, self._dtype = used.shape, used.device, used.dtype

    def get(self, dtype: torch.dtype | None = None, factor: float = 1.0) -> Tensor:
        """Return the values times a factor, on the device that computes. With no `dtype`, only FP8 is widened."""
        x, dtype = self.tensor, dtype or (self._dtype if self._dtype.itemsize > 1 else torch.float32)
        if x.dtype is not dtype or x.device != self._device or self._dtype is not dtype:
            x = x.to(self._device, self._dtype).to(dtype)
        return x if factor == 1 else x * factor

    def original(self) -> "Weight":
        """Return the weight that the model used, of which this may be another form."""
        return self

    def before_write(self, is_certain: bool) -> bool:
        """Take a copy, since somebody is about to write to the tensor. Return whether its memory still matters."""
        self.tensor, self.packer = self.tensor.clone(), None
        return False


class _Form(Weight):
    def __init__(self, whole: Weight, shape: Sequence[int]) -> None:
        self._whole, self.tensor, self.packer, self.shape = whole, whole.tensor, None, torch.Size(shape)

    def original(self) -> Weight:
        return self._whole


class Taps(_Form):
    """Some of a 3-D filter's taps in time, side by side as the channels of a 2-D filter."""

    def __init__(self, whole: Weight, taps: Sequence[int], channels_last: bool) -> None:
        super().__init__(whole, (whole.shape[0], whole.shape[1] * len(taps), *whole.shape[3:]))
        self._taps, self._channels_last = taps, channels_last

    def get(self, dtype: torch.dtype | None = None, factor: float = 1.0) -> Tensor:
        whole, first = self._whole.get(dtype, factor), self._taps[0]
        is_slice = list(self._taps) == list(range(first, first + len(self._taps)))
        taps = whole.narrow(2, first, len(self._taps)) if is_slice else whole[:, :, list(self._taps)]
        if self._channels_last:
            return taps.permute(0, 3, 4, 2, 1).contiguous().flatten(3).permute(0, 3, 1, 2)
        return taps.transpose(1, 2).contiguous().flatten(1, 2)


class Phases(_Form):
    """A transposed convolution's filter or bias, for a plain convolution that makes a block of pixels in its channels.

    Those channels lie by the block's row, then its column, and then the result's own channel.
    """

    def __init__(self, whole: Weight, stride: Sequence[int]) -> None:
        self._stride, count = stride, stride[0] * stride[1]
        taps = [-(-size // step) for size, step in zip(whole.shape[2:], stride, strict=False)]
        super().__init__(whole, (whole.shape[1] * count, whole.shape[0], *taps) if taps else (whole.shape[0] * count,))

    def get(self, dtype: torch.dtype | None = None, factor: float = 1.0) -> Tensor:
        whole, (down, across) = self._whole.get(dtype, factor), self._stride
        if whole.dim() == 1:
            return whole.repeat(down * across)
        padded = functional.pad(whole, (0, -whole.shape[3] % across, 0, -whole.shape[2] % down))
        by_phase = padded.unflatten(3, (-1, across)).unflatten(2, (-1, down)).flip(2, 4)
        return by_phase.permute(3, 5, 1, 0, 2, 4).reshape(self.shape)
