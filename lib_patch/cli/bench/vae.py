"""Race a VAE decode in strips against a whole one, and both against stock in fp32, in time and in memory."""

import copy
import functools
from typing import Any

import torch

from ...measure import peak
from ...measure.timing import race
from ...patching.walk import apply
from ...runtime.notices import one_line
from ...runtime.undo import UndoLog
from . import workloads
from .table import Table

_STOCK = "stock, fp32"


def run(device: torch.device, rounds: int, tiny: bool) -> dict[str, Any]:
    """On a card FastNorm runs in fp16, which it makes safe. Stock needs fp32 for SDXL's VAE."""
    log = UndoLog()
    try:
        stock, _ = workloads.build("VAE decode, 512 px", tiny, device, torch.float32, log)
        height, width = (4, 3) if tiny else (64, 80) if device.type == "cpu" else (128, 128)
        return _measure(stock, torch.randn(1, 4, height, width, device=device), rounds)
    except (ImportError, torch.cuda.OutOfMemoryError) as error:
        print(f"It is skipped: {one_line(error)}")
        return {"skipped": one_line(error)}
    finally:
        log.undo()


def _measure(stock: Any, z: torch.Tensor, rounds: int) -> dict[str, Any]:
    contenders, dtype = {_STOCK: functools.partial(stock, z)}, torch.float32 if z.is_cpu else torch.float16
    for name, low_memory in (("FastNorm, whole", False), ("FastNorm, strips", True)):
        apply(model := copy.deepcopy(stock).to(dtype), low_memory=low_memory)
        contenders[name] = functools.partial(model, z.to(dtype))
    pictures = {name: contender().float() for name, contender in contenders.items()}
    levels = {name: (y - pictures[_STOCK]).abs().mean().item() * 127.5 for name, y in pictures.items()}
    peaks = {name: peak.on_device(contender, z.device) for name, contender in contenders.items()}
    seconds = race(contenders, rounds, z.device)

    title = f"VAE decode, {8 * z.shape[3]} x {8 * z.shape[2]}"
    table = Table(title, 16, ["", "      ms", "speed", "peak MB", "of stock", "levels off"])
    for name in contenders:
        speed, share = seconds[_STOCK] / seconds[name], peaks[name] / peaks[_STOCK]
        table.row(
            name,
            f"{seconds[name] * 1e3:.0f}",
            f"{speed:.2f}x",
            peaks[name] // 10**6,
            f"{share:.0%}",
            f"{levels[name]:.4f}",
        )
    return {"seconds": seconds, "peak_bytes": peaks, "levels": levels}
