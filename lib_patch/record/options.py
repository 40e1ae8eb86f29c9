"""What a caller may choose about a recorded run, and the ways in which a graph can be computed."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Rung:
    """One way to compute a graph. The default takes each picture, or each frame of a video, whole."""

    rows: int = 0
    """The rows in one strip, or 0 to run the picture whole."""
    pixels: int = 0
    """The pixels in one strip, in place of `rows`. Upscalers use this: see `passes.bands`."""
    by_samples: bool = False
    """Whether the samples of a batch go one at a time."""
    parks: bool = False
    """Whether strips that do not fit the card wait in RAM."""
    few_shapes: bool = True
    """Whether a card convolves each strip in pieces of a few fixed shapes, even if it does not tune for each shape."""
    whole_video: bool = False
    """Whether a video's frames stay together as the model's own code had them, and do not go one at a time."""

    def has_strips(self) -> bool:
        return bool(self.rows or self.pixels)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to record one call of a model, and how to compute it."""

    name: str = "the model"
    """What messages call the model."""
    backend: str = "auto"
    """Either "auto", or "naive", which leaves out our kernels."""
    low_memory: bool | None = None
    """Whether to compute in strips. None does so when memory is short."""
    channels_last: bool = False
    """Whether to compute channels-last. The weights' layout is then not taken for stock's, as it may be converted."""
    wide_attention: bool = False
    """Whether fp16 attention computes its queries and keys in float32, as an encoder needs."""
    may_round: bool = True
    """Whether a CPU may multiply fp16 operands as 16-bit integers."""
    streams: bool = True
    """Whether parking may use pinned RAM and a second stream."""
    rung: Rung | None = None
    """A rung to take whatever memory is free, with all parked that may be. The nodes see the rung that was chosen."""

    packers: Mapping[int, object] = field(default_factory=dict)
    """The layer that may keep a packed copy of a weight, by the weight's `id`."""
    lasting: Collection[int] | None = None
    """The `memory_of` each weight that stays as it is. Any other is copied at its call. None trusts all weights."""
    output: Tensor | None = None
    """A tensor that the model only fills, piece by piece. Copies into it wait until the graph is computed."""

    progress: Callable[[float], object] | None = None
    """Is told the share of the work that is done, which never falls."""
    make_room: Callable[[float], object] | None = None
    """Asks the host to unload other models until so many bytes are free, or at most what it would free for stock."""
    reclaimable: Callable[[torch.device], float] | None = None
    """Gives the bytes that the host frees by itself as soon as somebody allocates, which therefore count as free."""
    step_aside: Callable[[], object] | None = None
    """If this is given, a record that cannot gain ends midway, calls this, and lets the model go on as it is."""

    is_local: bool = False
    """Whether the model is an upscaler. Only what is made from its input is recorded, and must all suit strips."""
    wraps: bool = False
    """Whether all padding is circular, so that a texture that tiles still does."""
    to_ram: bool = False
    """Whether the result goes to RAM, strip by strip."""
