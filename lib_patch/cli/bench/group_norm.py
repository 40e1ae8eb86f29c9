"""Race FastNorm's group norm + SiLU against torch's."""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...measure.timing import as_graph, race
from ...ops.group_norm import cuda_tiles
from ...runtime.notices import one_line
from .table import Table

Shape = tuple[int, ...]

GROUPS = 32
SHAPES: list[Shape] = [  # SD 1.5 at 512 pixels: five from the UNet, two from the VAE
    (2, 320, 64, 64),
    (2, 640, 32, 32),
    (2, 1280, 16, 16),
    (2, 1280, 8, 8),
    (2, 960, 64, 64),
    (1, 512, 128, 128),
    (1, 128, 512, 512),
]
RIVALS = ("webui default", "torch nchw", "torch nhwc", "naive", "torch.compile", "copy")
_LAYOUTS = (torch.contiguous_format, torch.channels_last)
_ROTATED_BYTES = 128 << 20  # more than any card's L2 cache


def run(
    shapes: list[Shape], device: torch.device, dtype: torch.dtype, rounds: int, *, compiles: bool
) -> dict[str, Any]:
    """Race each shape.

    On a GPU a small tensor's time is mostly Python's, so there the kernels also race in CUDA graphs.
    """
    headings = ["shape", "fastnorm ms", "ns/element", "extra kB", *RIVALS]
    table, results = Table("Group norm + SiLU", 16, headings), []
    for shape in shapes:
        results.append(result := _measure(shape, device, dtype, rounds, compiles=compiles))
        ours = result["seconds"]["fastnorm"]
        costs = [f"{ours * 1e3:.3f}", f"{ours * 1e9 / math.prod(shape):.3f}", result["extra_bytes"] // 1000]
        table.row(_label(shape), *costs, *_ratios(result["speedup"]))
    report = {"results": results, "geometric_mean_speedup": _print_means(table, results)}
    if graphed := [result["graph"] for result in results if "graph" in result]:
        table = Table("The same in CUDA graphs", 16, ["shape", "fastnorm ms", "GB/s", "copy GB/s", *RIVALS])
        for shape, result in zip(shapes, graphed, strict=True):
            speeds = (f"{result['bytes_per_second'][name] / 1e9:.0f}" for name in ("fastnorm", "copy"))
            table.row(_label(shape), f"{result['seconds']['fastnorm'] * 1e3:.4f}", *speeds, *_ratios(result["speedup"]))
        report["geometric_mean_graph_speedup"] = _print_means(table, graphed)
    for name, reason in {name: reason for result in results for name, reason in result["skipped"].items()}.items():
        print(f"{name} could not run: {reason}")
    return report


def _measure(shape: Shape, device: torch.device, dtype: torch.dtype, rounds: int, *, compiles: bool) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    sizes = (shape, shape[1], shape[1])
    x, weight, bias = (torch.randn(size, generator=generator).to(device, dtype) for size in sizes)
    copies = min(32, math.ceil(_ROTATED_BYTES / x.nbytes)) if _is_gpu(device) else 1
    nchw, nhwc = ([x.clone(memory_format=layout) for _ in range(copies)] for layout in _LAYOUTS)

    stock = functools.partial(_stock, weight=weight, bias=bias)
    ours = functools.partial(ops.group_norm, num_groups=GROUPS, weight=weight, bias=bias, act="silu")
    entries: dict[str, tuple[Callable[[Tensor], Tensor], list[Tensor]]] = {
        "fastnorm": (functools.partial(ours, backend=device.type), nhwc),
        "webui default": (functools.partial(_upcasting, weight=weight.float(), bias=bias.float()), nchw),
        "torch nchw": (stock, nchw),
        "torch nhwc": (stock, nhwc),
        "naive": (functools.partial(ours, backend="naive"), nhwc),
    }
    if compiles:
        torch.compiler.reset()  # or it would stop specialising after a few shapes
        compiled = functools.cache(lambda: torch.compile(_stock, dynamic=False))
        entries["torch.compile"] = (lambda x: compiled()(x, weight, bias), nhwc)

    expected = _stock(x.double(), weight.double(), bias.double())
    errors, skipped = {}, {}
    for name, (function, inputs) in list(entries.items()):
        try:
            errors[name] = (function(inputs[0]) - expected).abs().max().item()
        except Exception as error:  # no C++ compiler or Triton; no half kernel in an old torch
            if name == "fastnorm":
                raise
            skipped[name] = one_line(error)
            del entries[name]
    del expected

    entries["copy"] = (torch.clone, nhwc)
    contenders = {name: functools.partial(_on_each, *entry) for name, entry in entries.items()}
    result = {"shape": shape, **_timings(race(contenders, rounds, device), copies), "max_error": errors}
    result |= {"extra_bytes": extra_bytes(lambda: entries["fastnorm"][0](nhwc[0]), nhwc[0]), "skipped": skipped}
    if _is_gpu(device):
        result["graph"] = _in_graphs(contenders, nhwc, rounds)
    return result


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _in_graphs(contenders: dict[str, Any], inputs: list[Tensor], rounds: int) -> dict[str, Any]:
    """Race the contenders as CUDA graphs.

    Bandwidth counts three passes over the tensor where the kernel reads it twice, and otherwise two.
    """
    x, graphs = inputs[0], {name: as_graph(contender) for name, contender in contenders.items()}
    result = _timings(race(graphs, rounds, x.device), len(inputs))
    passes = {
        "fastnorm": 3 if cuda_tiles.cut(x.shape, x.dtype, GROUPS, channels_last=True).moments_bytes else 2,
        "copy": 2,
    }
    return result | {"bytes_per_second": {name: n * x.nbytes / result["seconds"][name] for name, n in passes.items()}}


def _on_each(function: Callable[[Tensor], Tensor], inputs: list[Tensor]) -> None:
    for x in inputs:
        function(x)


def _timings(seconds: dict[str, float], calls: int) -> dict[str, Any]:
    speedup = {name: seconds[name] / seconds["fastnorm"] for name in RIVALS if name in seconds}
    return {"seconds": {name: total / calls for name, total in seconds.items()}, "speedup": speedup}


def _stock(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(functional.group_norm(x, GROUPS, weight, bias))


def _upcasting(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Run ldm's GroupNorm32, then SiLU."""
    return functional.silu(functional.group_norm(x.float(), GROUPS, weight, bias).type(x.dtype))


class _Results(torch.overrides.TorchFunctionMode):
    """A mode that keeps every tensor that a torch function returns, so that no two share an address by turns."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.tensors.append(result)
        return result


def extra_bytes(call: Callable[[], Tensor], x: Tensor) -> int:
    """Return the bytes that a call on `x` allocates besides its output. The kernel gets all its memory from torch."""
    with _Results() as results:
        y = call()
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in results.tensors}
    return sum(size for address, size in sizes.items() if address not in (x.data_ptr(), y.data_ptr()))


def _print_means(table: Table, results: list[dict[str, Any]]) -> dict[str, float]:
    finishers = [name for name in RIVALS if all(name in result["speedup"] for result in results)]
    means = {name: statistics.geometric_mean(result["speedup"][name] for result in results) for name in finishers}
    table.row("geometric mean", "", "", "", *_ratios(means))
    return means


def _ratios(speedups: dict[str, float]) -> list[str]:
    return [f"{speedups[name]:.2f}x" if name in speedups else "-" for name in RIVALS]


def _label(shape: Shape) -> str:
    return ",".join(map(str, shape))
