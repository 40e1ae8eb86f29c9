"""Race FastNorm's group norm + SiLU against torch's, on the CPU."""

import argparse
import functools
import json
import platform
import statistics
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from ..cpu import group_norm as cpu_kernel
from ..notices import one_line
from .arguments import UsageError, blaming, positive
from .timing import race

Shape = tuple[int, ...]

GROUPS = 32
SHAPES = [  # SD 1.5 at 512 pixels: five from the UNet, two from the VAE
    (2, 320, 64, 64),
    (2, 640, 32, 32),
    (2, 1280, 16, 16),
    (2, 1280, 8, 8),
    (2, 960, 64, 64),
    (1, 512, 128, 128),
    (1, 128, 512, 512),
]
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
RIVALS = ("webui default", "torch nchw", "torch nhwc", "naive", "torch.compile", "copy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=_shape, action="append", metavar="N,C,H,W", help="repeatable (default: SD's)")
    parser.add_argument("--dtype", choices=DTYPES, default="fp16")
    parser.add_argument("--rounds", type=positive, default=21, help="turns for each contender (default: 21)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(arguments: argparse.Namespace) -> None:
    dtype = DTYPES[arguments.dtype]
    if failure := cpu_kernel.prepare(dtype):
        raise UsageError(failure)
    if arguments.json:
        with blaming("--json"):  # now, not after the race
            arguments.json.touch()

    machine = _machine()
    print(f"{arguments.dtype} group norm + SiLU; " + ", ".join(f"{key} {value}" for key, value in machine.items()))
    print("Each rival's median time over FastNorm's: above 1, FastNorm is faster.\n")
    _print_row("shape", ["fastnorm ms", "ns/element", "extra kB", *RIVALS])
    results = []
    for shape in arguments.shape or SHAPES:
        result = _measure(shape, dtype, arguments.rounds, not arguments.no_compile)
        results.append(result)
        ours = result["seconds"]["fastnorm"]
        costs = [f"{ours * 1e3:.3f}", f"{ours * 1e9 / torch.Size(shape).numel():.3f}", result["extra_bytes"] // 1000]
        _print_row(",".join(map(str, shape)), [*costs, *_ratios(result["speedup"])])

    finishers = [name for name in RIVALS if all(name in result["speedup"] for result in results)]
    means = {name: statistics.geometric_mean(result["speedup"][name] for result in results) for name in finishers}
    _print_row("geometric mean", ["", "", "", *_ratios(means)])
    for name, reason in {name: reason for result in results for name, reason in result["skipped"].items()}.items():
        print(f"{name} could not run: {reason}")
    if arguments.json:
        report = {"machine": machine, "dtype": arguments.dtype, "results": results, "geometric_mean_speedup": means}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


@torch.no_grad()
def _measure(shape: Shape, dtype: torch.dtype, rounds: int, with_compile: bool) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    nchw, weight, bias = (torch.randn(size, generator=generator).to(dtype) for size in (shape, shape[1], shape[1]))
    nhwc = nchw.contiguous(memory_format=torch.channels_last)
    ours = functools.partial(ops.group_norm, nhwc, GROUPS, weight, bias, act="silu")
    contenders: dict[str, Callable[[], Tensor]] = {
        "fastnorm": functools.partial(ours, backend="cpu"),
        "webui default": functools.partial(_upcasting, nchw, weight.float(), bias.float()),
        "torch nchw": functools.partial(_stock, nchw, weight, bias),
        "torch nhwc": functools.partial(_stock, nhwc, weight, bias),
        "naive": functools.partial(ours, backend="naive"),
    }
    if with_compile:
        torch.compiler.reset()  # or it would stop specialising after a few shapes
        compiled = functools.cache(lambda: torch.compile(_stock, dynamic=False))
        contenders["torch.compile"] = lambda: compiled()(nhwc, weight, bias)

    expected = _stock(nchw.double(), weight.double(), bias.double())
    errors, skipped = {}, {}
    for name, contender in list(contenders.items()):
        try:
            errors[name] = (contender() - expected).abs().max().item()
        except Exception as error:  # no C++ compiler; no half kernel in an old torch
            skipped[name] = one_line(error)
            del contenders[name]
    del expected

    seconds = race(contenders | {"copy": nhwc.clone}, rounds)
    return {
        "shape": shape,
        "seconds": seconds,
        "speedup": {name: seconds[name] / seconds["fastnorm"] for name in RIVALS if name in seconds},
        "max_error": errors,
        "extra_bytes": extra_bytes(contenders["fastnorm"], nhwc),
        "skipped": skipped,
    }


def _stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(functional.group_norm(x, GROUPS, weight, bias))


def _upcasting(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """ldm's GroupNorm32, then SiLU."""
    return functional.silu(functional.group_norm(x.float(), GROUPS, weight, bias).type(x.dtype))


class _Results(torch.overrides.TorchFunctionMode):
    """Keeps every tensor that a torch function returns, so that no two share an address by turns."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.tensors.append(result)
        return result


def extra_bytes(call: Callable[[], Tensor], x: Tensor) -> int:
    """What a call on `x` allocates besides its output. The kernel gets all its memory from torch."""
    with _Results() as results:
        y = call()
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in results.tensors}
    return sum(size for address, size in sizes.items() if address not in (x.data_ptr(), y.data_ptr()))


def _machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    versions = {"torch": str(torch.__version__), "numba": metadata.version("numba")}
    return {"cpu": cpu or platform.processor(), "threads": torch.get_num_threads(), **versions}


def _ratios(speedups: dict[str, float]) -> list[str]:
    return [f"{speedups[name]:.2f}x" if name in speedups else "-" for name in RIVALS]


def _print_row(label: str, cells: list[Any]) -> None:
    widths = (11, 10, 8, *(max(7, len(name)) for name in RIVALS))
    print(
        f"{label:<16}", *(f"{cell:>{width}}" for cell, width in zip(cells, widths, strict=True)), sep="  ", flush=True
    )


def _shape(text: str) -> Shape:
    shape = tuple(positive(size.strip()) for size in text.split(","))
    if len(shape) != 4 or shape[1] % GROUPS or torch.Size(shape).numel() == GROUPS:
        raise argparse.ArgumentTypeError(f"{text!r} is not N,C,H,W with {GROUPS} groups of more than one value")
    return shape
