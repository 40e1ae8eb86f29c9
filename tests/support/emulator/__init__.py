"""An emulated NVIDIA card: the product's launcher, the real NVRTC, a stand-in driver, and the .cu source on the CPU."""

import contextlib
import ctypes
import functools
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from lib_patch.ops.registry import OPERATIONS
from lib_patch.runtime.cuda import driver, nvrtc, self_check
from lib_patch.runtime.cuda.errors import CudaError
from lib_patch.self_checks import on_card

from .. import native
from ..native import need
from .guards import GuardedAllocations, guarded

HERE = Path(__file__).parent
CPU = torch.device("cpu")
KERNELS = {name: operation.kernels["cuda"] for name, operation in OPERATIONS.items()}
ENTRY_POINTS = """
extern "C" void call_with_job(void (*kernel)(Job), const Job* job) { kernel(*job); }
extern "C" int job_size() { return sizeof(Job); }
extern "C" void* touch_shared_memory() { __shared__ char byte; return &byte; }
"""
CHECKS = ["-fsanitize=bounds,alignment,signed-integer-overflow", "-fsanitize-undefined-trap-on-error"]


def compiler():
    with contextlib.suppress(CudaError):
        return nvrtc.load()
    need(False, "NVRTC, which comes with torch's CUDA builds")


def _build(source, *flags):
    return native.build(source, "-std=c++17", "-O2", "-march=native", "-U_FORTIFY_SOURCE", f"-I{HERE}", *flags)


@functools.cache
def stand_in():
    need(sys.platform == "linux", "Linux")
    nvidia = compiler().file.parents[2]
    header = next((file for file in nvidia.glob("*/include/cuda.h")), None)
    need(header, "cuda.h, which comes with torch's CUDA builds")
    library = ctypes.CDLL(str(_build((HERE / "driver.cpp").read_text(), f"-I{header.parent}")), ctypes.RTLD_GLOBAL)
    library.launches.restype = library.signature.restype = ctypes.c_char_p
    return library


@functools.cache
def host_build(source):
    return _build(f'#include "shim.h"\n{source}{ENTRY_POINTS}', "-fno-gnu-unique", *CHECKS)


class Card:
    """What a test can set and read."""

    def __init__(self, source, arch):
        self.driver, self.name, self.stream = stand_in(), "Emulated RTX", 0
        self.driver.reset()
        self.variable("card_arch").value = arch
        for module in KERNELS.values():
            self.use(module.KERNELS.program.source())
        if source:
            self.use(source)

    def use(self, source):
        self.driver.use_host_build(bytes(host_build(source)))

    def variable(self, name):
        return ctypes.c_int.in_dll(self.driver, name)

    def properties(self, index):
        major, minor = divmod(self.variable("card_arch").value, 10)
        return SimpleNamespace(name=self.name, major=major, minor=minor, total_memory=8 << 30)

    def launches(self):
        """Each (kernel, card, stream)."""
        lines = map(str.split, self.driver.launches().decode().splitlines())
        return [(kernel, int(card), int(stream)) for kernel, card, stream in lines]


@contextlib.contextmanager
def card(source=None, arch=86, boot=None, strict=False):
    """Make the CPU stand for a card: its tensors go to the CUDA kernel.

    `source` replaces the kernels' in this process. With `boot` there is a self-check, whose process runs
    that code first, where `card` is its card.
    `strict` adds guard pages, and runs each call in both orders of threads.
    """
    emulated = Card(source, arch)
    in_subprocess = f"from support import emulator; held = emulator.card(arch={arch}); card = held.__enter__(); {boot}"
    compare = on_card.compare
    replacements = [
        (driver, "LIBRARY", emulated.driver._name),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "get_device_properties", emulated.properties),
        (torch._C, "_cuda_getCurrentRawStream", lambda index: emulated.stream and index << 40 | emulated.stream),
        (self_check, "_BOOT", f"{self_check._BOOT}; {in_subprocess}"),
        (on_card, "compare", lambda device, name: compare(CPU, name)),
    ]
    replacements += [(self_check, "require_pass", lambda *_, **__: None)] * (boot is None)
    for name, module in KERNELS.items():
        replacements += [(OPERATIONS[name], "kernels", {"cpu": module, "cuda": module})]
        replacements += [(OPERATIONS[name], "_plans", {}), (OPERATIONS[name], "_choices", {})]
        replacements += [(module.KERNELS, "loaded", {}), (module.KERNELS, "failures", {})]
        replacements += [(module, "plan", _both_ways(emulated, module.plan))] * strict
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.callback(driver._library.cache_clear)
        driver._library.cache_clear()
        yield emulated


def _both_ways(emulated, plan):
    """Launch forwards with every tensor's end at a guard page, then backwards with its start at one.

    A missing barrier shows in one order or the other, as NaN or as different bits.
    """

    def checked(*arguments):
        results = []
        for backwards in (False, True):
            emulated.variable("backwards").value = backwards
            copies = [guarded(a, not backwards) if isinstance(a, torch.Tensor) else a for a in arguments]
            with GuardedAllocations(not backwards):
                results.append(plan(*copies)(*copies))
        torch.testing.assert_close(
            *results, rtol=0, atol=0, equal_nan=True, msg="the threads' order changes the result"
        )
        return results[0].clone()

    return lambda *_: checked
