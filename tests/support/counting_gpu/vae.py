"""The memory and the convolutions of Stable Diffusion's VAE and of Wan's in fp16, on the counting GPU."""

import contextlib
import copy
import functools
import importlib
import io
import math
import time
from unittest import mock

import torch

import lib_patch
from lib_patch import runner
from lib_patch.cli.bench import libraries, workloads
from lib_patch.ops.registry import OPERATIONS
from lib_patch.record.plan import execution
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
    workloads.speed_up_ldm(log := UndoLog())
    shape = (1, 3, height, width) if part == "Encoder" else (1, 4, height // 8, width // 8)
    model, free = _model(part), 250_000 * max(width, height) if mode == "parked" else math.inf
    _patch(model, mode)
    found = measure(card, model, shape, free, watcher)
    log.undo()
    return found | _facts(model, mode)


def count_beside_a_host(card):
    """A decode of 1024 pixels with 256 MB free, where the host evicts up to 6 GB of weights when somebody allocates."""
    lib_patch.remove(model := _model("Decoder"))
    prepare = functools.partial(contextlib.nullcontext, runner.Options(channels_last=True, reclaimable=lambda _: 6e9))
    workloads.speed_up_ldm(log := UndoLog())
    found = measure(
        card, lambda z: runner.run_vae(model, functools.partial(model, z), prepare), (1, 4, 128, 128), 256e6
    )
    log.undo()
    return found | {"rung": runner.last_run(model).rung}


def count_in_float32(card):
    """Return the bytes that a decode of 1024 pixels counts on. cuDNN transposes each convolution's operands there."""
    lib_patch.apply(model := copy.deepcopy(_model("Decoder")).float())
    measure(card, lambda z: model(z.float()), (1, 4, 128, 128))
    return runner.last_run(model).bytes


@functools.cache
def _wan():
    with torch.device("meta"):
        model = importlib.import_module("diffusers").AutoencoderKLWan()
    return torch.nn.Module.to_empty(torch.nn.Module.half(model.eval()), device="cuda")


def count_wan(card, mode, width, height, frames=1):
    """diffusers' decode. Besides the result, "small card" has 512 MB free for a picture and 2 GB for a video."""
    free = (2e9 if frames > 1 else 512e6) + 6 * width * height * frames if mode == "small card" else math.inf
    _patch(model := _wan(), mode)
    found = measure(card, lambda z: model.decode(z).sample, (1, 16, frames // 4 + 1, height // 8, width // 8), free)
    return found | _facts(model.decoder, mode)


def _patch(model, mode):
    lib_patch.remove(model)
    if mode != "stock":
        lib_patch.apply(model, low_memory={"whole": False, "strips": True}.get(mode))


def _facts(part, mode):
    run = runner.Run() if mode == "stock" else runner.last_run(part)
    assert not run.why_not, run
    return {"counted": run.bytes, "ram": run.parked, "moved": run.moved}


def measure(card, call, shape, free=math.inf, watcher=None):
    """The most bytes that one call takes beyond its weights, its input and its result, and its launches."""
    rooms, x = {"cpu": math.inf, "cuda": free}, torch.empty(shape, dtype=torch.float16, device="cuda")
    card.peak.value, before, launches = card.used.value, card.used.value, card.launches.value
    room = mock.patch.object(shortage, "room", lambda place: shortage.Room(*[rooms[place.type]] * 2, "the card"))
    with room, Workspaces() if torch.version.hip else contextlib.nullcontext(), watcher or contextlib.nullcontext():
        y = call(x)
    assert not device.pinned
    return {"card": card.peak.value - before - y.nbytes * y.is_cuda, "launches": card.launches.value - launches}


@contextlib.contextmanager
def first_step():
    """Give a list that gets the thread's time at which each plan begins to run."""
    times, own = [], execution.Execution.run
    with mock.patch.object(execution.Execution, "run", lambda *a: times.append(time.thread_time()) or own(*a)):
        yield times


class Workspaces(torch_compat.TorchDispatchMode):
    """Gives a convolution the workspace that it has without cuDNN, where each window of a sample is written out."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        y = function(*args, **(kwargs or {}))
        if function.overloadpacket.__name__ == "convolution" and args[1].shape[-1] > 1:
            y.new_empty(args[1].shape[1:].numel() * y.shape[2:].numel())
        return y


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
