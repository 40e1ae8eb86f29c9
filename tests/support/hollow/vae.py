"""The memory and the convolutions of Stable Diffusion's VAE in fp16, on the hollow card."""

import contextlib
import functools
import io
import math
from unittest import mock

import torch

import lib_patch
from lib_patch.cli.bench import libraries, workloads
from lib_patch.ops.registry import OPERATIONS
from lib_patch.patching.rules import runner
from lib_patch.runtime import shortage, torch_compat
from lib_patch.runtime.undo import UndoLog

from .. import device

SIZES = ((2048, 2048), (4096, 4096), (8192, 5120))
MODES = ("stock", "whole", "strips", "parked")
"""Stock's attention is taken to build no scores. "parked" has 512 MB free at 2048 pixels, and more by the side."""


@functools.cache
def _model(part):
    sizes = {**workloads._VAE, "ch": 128, "num_res_blocks": 2, "z_channels": 4}
    with torch.device("meta"), contextlib.redirect_stdout(io.StringIO()):
        model = getattr(libraries.load("ldm", "diffusionmodules.model"), part)(**sizes)
    return model.eval().half().to_empty(device="cuda")


@contextlib.contextmanager
def another_make():
    """An AMD card, which gets the plain-torch path."""
    with mock.patch.object(torch.version, "hip", "6.4"), contextlib.ExitStack() as stack:
        for operation in OPERATIONS.values():
            for owner, name in ((operation, "_choices"), *((operation.on_cards, n) for n in ("loaded", "failures"))):
                stack.enter_context(mock.patch.object(owner, name, {}))
        yield


def count(card, part, mode, width, height, watcher=None):
    """The most bytes that one call takes beyond its weights, its input and its result, and what else it did."""
    workloads.speed_up_ldm(log := UndoLog())
    lib_patch.remove(model := _model(part))
    if mode != "stock":
        lib_patch.apply(model, low_memory={"whole": False, "strips": True}.get(mode))
    free = 250_000 * max(width, height) if mode == "parked" else math.inf
    rooms = {"cpu": math.inf, "cuda": free}
    log.replace(shortage, "room", lambda place: shortage.Room(*[rooms[place.type]] * 2, "the card"))
    shape = (1, 3, height, width) if part == "Encoder" else (1, 4, height // 8, width // 8)
    x = torch.empty(shape, dtype=torch.float16, device="cuda")
    card.peak.value, before, launches = card.used.value, card.used.value, card.launches.value
    with watcher or contextlib.nullcontext():
        y = model(x)
    log.undo()
    run = {} if mode == "stock" else runner.LAST_RUNS[model]
    assert not run.get("why_not"), run
    assert not device.pinned
    found = {"card": card.peak.value - before - y.nbytes, "launches": card.launches.value - launches}
    return found | {"counted": run.get("bytes", 0), "ram": run.get("parked", 0), "moved": run.get("moved", 0)}


class Shapes(torch_compat.TorchDispatchMode):
    """Those of the convolutions, and the most elements and bytes of any tensor."""

    def __init__(self):
        super().__init__()
        self.convolutions, self.elements, self.bytes = set(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        y = function(*args, **(kwargs or {}))
        if function.overloadpacket.__name__ in ("convolution", "conv2d"):
            self.convolutions.add(str([getattr(argument, "shape", argument) for argument in args]))
        if type(y) is torch.Tensor and y.is_cuda:
            self.elements, self.bytes = max(self.elements, y.numel()), max(self.bytes, y.nbytes)
        return y
