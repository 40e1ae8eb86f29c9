"""Describe what FastNorm finds and chooses on this machine, for a bug report."""

import itertools
import os
import platform
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from .. import __version__, runner
from ..ops.registry import OPERATIONS
from ..patching import replay
from ..patching.rules import channels_last
from ..runtime.cuda import cache, cards, cudnn_attention, driver, nvrtc, self_check
from ..runtime.notices import one_line
from . import machine


def lines(more_facts: Iterable[tuple[str, str]] = ()) -> Iterator[str]:
    home = os.path.expanduser("~")
    for label, fact in itertools.chain(_facts(cuda_devices()), more_facts):
        yield f"{label + ':':<16} {fact.replace(home + os.sep, '~' + os.sep)}"  # keeps the user's name out


def cuda_devices() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _facts(devices: list[torch.device]) -> Iterator[tuple[str, str]]:
    build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'absent'}"
    yield "FastNorm", f"{__version__}, kernel source {cache.source_digest()[:12]}"
    yield "System", f"{platform.platform()}, Python {platform.python_version()}"
    yield "torch", f"{torch.__version__}, {build}"
    yield "Numba", machine.version_of("numba")
    yield "NVRTC", _attempt(lambda: "{}.{}, {}".format(*nvrtc.load().version, nvrtc.load().file))
    yield "Driver", _attempt(driver.version)
    yield "Cache", f"{cache.folder()}, {'writable' if cache.keeps('probe') else 'NOT writable'}"
    yield "cpu", f"{machine.cpu_name()}, {torch.get_num_threads()} threads"
    yield from _choices(torch.device("cpu"))
    for device in devices:
        yield str(device), _attempt(_card, device)
        yield from _choices(device)
    if not devices:
        yield "cuda", "torch sees no card"


def _choices(device: torch.device) -> Iterator[tuple[str, str]]:
    for name, operation in OPERATIONS.items():
        if device.type not in operation.kernels:
            continue
        reason = operation.obstacle(device, torch.float16)
        yield f"  {name}", f"torch's own, as {reason}" if reason else "FastNorm's kernel"
    if device.type == "cuda":
        yield "  VAE runner", self_check.obstacle(device, runner.CHECK) or "in use"
        yield "  replay", self_check.obstacle(device, replay.CHECK) or "passed its self-check"
        if cudnn_attention.is_wanted(device):
            yield "  cuDNN's attention", self_check.obstacle(device, cudnn_attention.CHECK) or "in use"
    convolution = nn.Conv2d(1, 1, 3, device="meta", dtype=torch.float16)
    yield "  fp16 layout", "channels-last" if channels_last.pays_for(convolution, device) else "left as it is"


def _card(device: torch.device) -> str:
    card = cards.find(device)
    return f"{card.name}, sm_{card.arch}, {torch.cuda.get_device_properties(card.index).total_memory / 2**30:.0f} GB"


def _attempt(find: Callable[..., str], *arguments: object) -> str:
    try:
        return find(*arguments)
    except Exception as error:
        return one_line(error)
