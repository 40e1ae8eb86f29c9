"""Race a VAE decode in strips against a whole one, and both against stock in fp32, in time and in memory."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...measure import peak
from ...measure.timing import race
from ...patching.walk import apply
from ...runner import last_run
from ...runtime.notices import one_line
from ...runtime.undo import UndoLog
from . import workloads
from .table import Table

_SMALL_CARD = 2e9


def run(device: torch.device, rounds: int, *, tiny: bool) -> dict[str, Any]:
    """Race the decodes. On a card FastNorm runs in fp16, which it makes safe, while stock needs fp32 for SDXL's VAE."""
    log, results = UndoLog(), {}
    try:
        stock, _ = workloads.build("VAE decode, 512 px", tiny, device, torch.float32, log)
        model = copy.deepcopy(stock).to(torch.float32 if device.type == "cpu" else torch.float16)
        ours = {f"FastNorm, {name}": _decoder(model, name == "strips") for name in ("whole", "strips")}
        height, width = (4, 3) if tiny else (64, 80) if device.type == "cpu" else (128, 128)
        results = _measure({"stock, fp32": stock} | ours, torch.randn(1, 4, height, width, device=device), rounds)
        if device.type == "cuda" and not tiny:
            del stock
            ours["FastNorm, 2 GB card"] = functools.partial(_on_a_small_card, _decoder(model, None))
            results["large"] = _measure(ours, torch.randn(1, 4, 256, 256, device=device), rounds)
            print(
                "On the 2 GB card:", results.setdefault("on a small card", (run := last_run(model)) and run.as_dict())
            )
    except (ImportError, torch.cuda.OutOfMemoryError) as error:
        print(f"It is skipped: {one_line(error)}")
        results["skipped"] = one_line(error)
    finally:
        log.undo()
    return results


def _decoder(model: Any, low_memory: bool | None) -> Callable[[Tensor], Tensor]:
    """Return a function that decodes with this setting.

    The contenders share one model, as a small card has no room for copies.
    """

    def decode(z: Tensor) -> Tensor:
        if getattr(model, "is_raced_with", ...) is not low_memory:
            apply(model, low_memory=low_memory)
            model.is_raced_with = low_memory
        return model(z.to(model.conv_in.weight.dtype))

    return decode


def _on_a_small_card(decode: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    if torch.cuda.memory_reserved() > _SMALL_CARD:
        torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(_SMALL_CARD / torch.cuda.mem_get_info()[1], 1.0))
    try:
        return decode(z)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _measure(decoders: dict[str, Any], z: Tensor, rounds: int) -> dict[str, Any]:
    """Race the decoders, of which the first is the baseline."""
    contenders, first = {name: functools.partial(decode, z) for name, decode in decoders.items()}, next(iter(decoders))
    pictures = {name: contender().float().cpu() for name, contender in contenders.items()}
    levels = {name: (y - pictures[first]).abs().mean().item() * 127.5 for name, y in pictures.items()}
    seconds = race(contenders, rounds, z.device)
    reserved = {name: peak.reserved(contender, z.device) for name, contender in contenders.items() if z.is_cuda}
    peaks = {name: peak.on_device(contender, z.device) for name, contender in contenders.items()}

    title = f"VAE decode, {8 * z.shape[3]} x {8 * z.shape[2]}"
    table = Table(title, 20, ["", "      ms", "speed", "peak MB", "share", "reserved", "levels off"])
    for name in contenders:
        table.row(
            name,
            f"{seconds[name] * 1e3:.0f}",
            f"{seconds[first] / seconds[name]:.2f}x",
            peaks[name] // 10**6,
            f"{peaks[name] / peaks[first]:.0%}",
            reserved[name] // 10**6 if reserved else "-",
            f"{levels[name]:.4f}",
        )
    return {"seconds": seconds, "peak_bytes": peaks, "reserved_bytes": reserved, "levels": levels}
