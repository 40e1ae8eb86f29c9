"""What FastNorm keeps on a module that it has patched: the options, and the names of the rules in effect.

Nothing in a state refers to its module, so copies and replicas work on themselves, and the module is freed like a
stock one.
"""

from dataclasses import dataclass
from typing import Any

STATE = "_fastnorm_state"
"""The key of the `PatchState` in a module's `__dict__`. Pickles hold it, so it never changes."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    """What the rules may do to one module. `walk.apply` describes the options that users choose."""

    backend: str = "auto"
    channels_last: bool = False
    fuse: bool = False
    pack: bool = False
    on_cpu: bool = False
    any_size: bool = False
    """Whether small layers are patched too, because the model's calls are large or the caller has asked."""
    low_memory: bool | None = None
    guarded: bool = False
    """Whether channels-last holds only in those calls of the enclosing model that `layout_guard` has cleared."""
    replay: bool | None = False
    """Whether a UNet's steps are replayed from CUDA graphs. None does so where it is seen to pay."""
    cudnn_attention: bool = False
    """Whether fused transformer blocks prefer cuDNN's attention, where torch has no flash attention."""

    @property
    def kernels(self) -> bool:
        return self.backend != "naive"


@dataclass(eq=False, kw_only=True, slots=True)
class PatchState:
    """Each walk gives a module a new state, which is how replay's guard notices a change of options or rules."""

    options: Options
    rules: tuple[str, ...]
    least_input: int = 0
    """For a convolution or linear layer, the elements of the smallest float32 input that gains from a CPU engine."""

    # Higher layers own these caches and their types. A pickle or a deep copy starts without them.
    census: Any = None
    replay_region: Any = None
    replay_steps: Any = None
