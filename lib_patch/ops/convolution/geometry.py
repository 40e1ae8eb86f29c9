"""The size of a convolution's result along each axis of a picture or a video."""

from collections.abc import Sequence

Sizes = Sequence[int]
"""One number for each axis."""


def spans_of(taps: Sizes, dilation: Sizes) -> list[int]:
    """Return how many pixels lie between a filter's first and last taps, counting both."""
    return [(count - 1) * gap + 1 for count, gap in zip(taps, dilation, strict=True)]


def convolved_size(size: Sizes, spans: Sizes, stride: Sizes, padding: Sizes) -> list[int]:
    axes = zip(size, spans, stride, padding, strict=True)
    return [(n + 2 * pad - span) // step + 1 for n, span, step, pad in axes]


def transposed_size(
    size: Sizes, spans: Sizes, stride: Sizes, padding: Sizes, output_padding: Sizes
) -> list[int] | None:
    """Return the size of a transposed convolution's result, or None if that is not a crop of the unpadded result."""
    axes = list(zip(size, spans, stride, padding, output_padding, strict=True))
    if not all(0 <= extra <= min(pad, step - 1) for *_, step, pad, extra in axes):
        return None
    return [(n - 1) * step + span - 2 * pad + extra for n, span, step, pad, extra in axes]
