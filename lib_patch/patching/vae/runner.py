"""Choose between the whole picture and strips, run the stages, and note how that went."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.registry import OPERATIONS
from ...runtime import notices, shortage, torch_compat
from ...runtime.cuda import self_check
from .. import edits
from . import memory, stages, strips, whole
from .arithmetic import Arithmetic
from .stages import Declined, Stage

CHECK = "vae"
"""The name of its part of the self-check."""
STRIPS = (16, 64)
"""The second count is for when the first does not fit. It saves another tenth, for four times the launches."""
LAST_RUNS: "weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]" = weakref.WeakKeyDictionary()
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def run(model: Any, stock: Any, x: Tensor) -> Any:
    """The encoder's or decoder's result, or NotImplemented."""
    try:
        return _run(model, stages.of(model, stock), x)
    except Declined as reason:
        LAST_RUNS[model] = {"why_not": str(reason)}
    except RuntimeError as error:  # the driver refused a launch, or this device lacks an operation
        if shortage.has_run_out(error):
            raise
        LAST_RUNS[model] = {"why_not": notices.one_line(error)}
        notices.post(CHECK, f"the VAE runs its own steps ({notices.one_line(error)}).")
        for operation in OPERATIONS.values():
            operation.forget()  # a kernel may have retired
    return NotImplemented


def _run(model: Any, steps: list[Stage], x: Tensor) -> Tensor:
    if not (edits.may_fuse(x) and _is_usual(steps, x)):
        raise Declined("its input is not a usual one, or is followed for gradients")
    if reason := self_check.obstacle(x.device, CHECK):
        raise Declined(reason)
    record, cast = model.__dict__[edits.RECORD], x.is_cuda and torch_compat.autocast_dtype()
    x, backend = x.to(cast) if cast else x, "naive" if record["backend"] == "naive" else "auto"
    how = Arithmetic(x.new_empty(0), backend, bool(cast), is_encoder=type(model).__name__ == "Encoder")
    with torch_compat.without_autocast():
        y, count = _in_the_memory_there_is(how, steps, x, record.get("low_memory"))
    height, width = _picture_size(steps, x)
    LAST_RUNS[model] = {
        "width": width,
        "height": height,
        "dtype": str(x.dtype).removeprefix("torch."),
        "scaled": how.scale != 1,
        "strips": count,
        "bytes": memory.needed(steps, x, count),
        "why_not": None,
    }
    return y


def _is_usual(steps: list[Stage], x: Tensor) -> bool:
    if x.dim() != 4 or x.dtype not in _DTYPES or (x.is_cpu and torch_compat.cpu_is_autocasting()):
        return False
    has_pixels = x.numel() > 0 and all(map(all, memory.sizes(steps, *x.shape[2:])))
    return has_pixels and x.shape[1] == steps[0].layers[0].in_channels


def _picture_size(steps: list[Stage], x: Tensor) -> tuple[int, int]:
    return max(memory.sizes(steps, *x.shape[2:]))


def _in_the_memory_there_is(
    how: Arithmetic, steps: list[Stage], x: Tensor, low_memory: bool | None
) -> tuple[Tensor, int]:
    """The result, and the number of strips that it took."""
    if low_memory is False:
        return run_stages(how, steps, x, 0), 0
    counts, free = [*STRIPS] if low_memory else [0, *STRIPS], shortage.free(x.device)
    while len(counts) > 1 and free is not None and memory.MARGIN * memory.needed(steps, x, counts[0]) > free:
        del counts[0]  # beforehand, since NVIDIA's driver on Windows spills into RAM and crawls, with no error
    for count in counts:
        try:
            return run_stages(how, steps, x, count), count
        except (RuntimeError, MemoryError) as error:  # leaving this clause frees the attempt's tensors
            if not shortage.has_run_out(error):
                raise
    (height, width), needed = _picture_size(steps, x), memory.MARGIN * memory.needed(steps, x, counts[-1])
    raise torch.cuda.OutOfMemoryError(  # Forge catches this one, and tries tiles
        f"FastNorm: the VAE ran out of memory at {width} x {height}, even in strips. That size needs about "
        f"{needed / 1e6:.0f} MB, and {x.device} has {'less' if free is None else f'{free / 1e6:.0f} MB'} free. "
        "Try a smaller picture, or close other programs."
    )


def run_stages(how: Arithmetic, steps: list[Stage], x: Tensor, count: int) -> Tensor:
    """In so many strips, or whole if that is 0."""
    if count and len(x) > 1:
        return torch.cat([run_stages(how, steps, sample, count) for sample in x.split(1)])
    held: Any = [x]
    splits = memory.in_strips(steps, x) if count else [False] * len(steps)
    for index, (stage, is_split) in enumerate(zip(steps, splits, strict=True)):
        if is_split and type(held) is list:
            held = strips.split(held.pop(), count, 2 ** sum(later.kind == "halve" for later in steps[index:]))
        elif not is_split and type(held) is not list:
            held = [strips.join(held)]
        y = getattr(strips if is_split else whole, stage.kind)(how, held, *stage.layers)
        held = y if is_split else [y]
        del y
    return held.pop() if type(held) is list else strips.join(held).contiguous()
