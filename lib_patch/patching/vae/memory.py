"""What a run needs, counted from its stages."""

from collections.abc import Iterator

from torch import Tensor

from .stages import Stage

MARGIN = 1.25
"""For what the count leaves out: the libraries' workspaces, and the gaps in torch's cache."""


def sizes(stages: list[Stage], height: int, width: int) -> Iterator[tuple[int, int]]:
    """Of each stage's result."""
    for stage in stages:
        if stage.kind in ("double", "halve"):
            height, width = (2 * height, 2 * width) if stage.kind == "double" else (height // 2, width // 2)
        yield height, width


def in_strips(stages: list[Stage], x: Tensor) -> list[bool]:
    """Which stages are large enough to need strips: those at more than a quarter of the picture's size each way."""
    heights = [x.shape[2], *(height for height, _ in sizes(stages, *x.shape[2:]))]
    return [stage.kind != "attention" and 4 * max(heights[i : i + 2]) > max(heights) for i, stage in enumerate(stages)]


def needed(stages: list[Stage], x: Tensor, strips: int) -> int:
    """The bytes of the tensors that are alive at once, at most. Strips take one sample at a time."""
    results = [stage.channels * h * w for stage, (h, w) in zip(stages, sizes(stages, *x.shape[2:]), strict=True)]
    peaks, before = [], x[0].numel()
    for stage, after, is_split in zip(stages, results, in_strips(stages, x), strict=True):
        whole = _alive(stage.kind, before, after)
        queued = max(before, 2 * after if stage.kind == "block" else after)  # a block also queues its shortcut
        peaks.append(queued + (whole - queued) // strips if strips and is_split else whole)
        before = after
    return max(peaks) * x.element_size() * (1 if strips else len(x))


def _alive(kind: str, before: int, after: int) -> int:
    """The elements that a stage holds at once when it runs whole, from those of its input and its result."""
    if kind == "block":  # the input, its norm and the shortcut; or the shortcut, a norm, a convolution and their sum
        return max(2 * before + (before != after) * after, 4 * after)
    if kind == "attention":  # the input, its norm, queries, keys, values and their result, in float32 at worst
        return 12 * after
    return 2 * max(before, after) + min(before, after)
