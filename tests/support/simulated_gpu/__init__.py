"""A card that computes: its tensors have the device "cuda", and lie in host memory that counts against a cap.

Torch's CPU kernels do torch's arithmetic, and the emulator runs FastNorm's kernels. There is no cache of freed memory
and no workspace, so it shows a picture's path, dtypes, layouts and memory, and nothing of a GPU's speed. queues.h
describes its streams and graphs.
"""

import contextlib
import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from lib_patch.runtime import torch_compat
from lib_patch.runtime.cuda import driver, self_check

from .. import device, emulator, streams

CARDS = {"RTX 3060": 86, "RTX 2060": 75, "GTX 1660": 75}
card = SimpleNamespace()
"""Counters, each with a `value`: bytes `used`, their `peak` and `cap`, those `idle` in graphs' pools, graphs'
`replays`, and torch's `convolutions` and `group_norms`.
"""
_IDLE = ("ipc_collect", "manual_seed", "manual_seed_all", "_lazy_init")


def install(name="RTX 3060", gigabytes=8.0, checked=True):
    """If it is `checked`, FastNorm's self-check runs as it does for users, in a process with such a card of its own."""
    memory = int(gigabytes * 2**30)
    sources = [Path(__file__).with_name(file) for file in ("queues.h", "card.cpp")]
    library = device.plug_in(sources, f"NVIDIA GeForce {name}", CARDS[name], memory)
    streams.state.slowness = 10.0  # it is not a card that waits for its host
    for counter in ("used", "peak", "cap", "idle", "replays", "prompt_stream", "convolutions", "group_norms"):
        setattr(card, counter, ctypes.c_long.in_dll(library, counter))
    card.cap.value = memory
    device.answer(**dict.fromkeys(_IDLE), get_rng_state_all=[])
    device.answer(is_bf16_supported=CARDS[name] >= 80)
    _report_memory()
    torch_compat.attention_with_sums = _attention_with_sums
    sys.modules.setdefault("triton", None)  # it would look for a real driver
    torch.UntypedStorage.clone = _clone_storage
    torch.Generator = type("Generator", (torch.Generator,), {"__new__": _host_generator})

    driver.LIBRARY = emulator.Card(None, CARDS[name]).driver._name
    hook = ctypes.c_void_p.in_dll(emulator.stand_in(), "put_off_kernel_hook")
    hook.value = ctypes.cast(library.put_off_kernel, ctypes.c_void_p).value
    tests = str(Path(__file__).parents[2])
    self_check._BOOT += (
        f"; sys.path.append({tests!r}); from support import simulated_gpu; simulated_gpu.install({name!r})"
    )
    if not checked:
        self_check.require_pass = lambda *_, **__: None


def require():
    """For a test that is marked gpu, but needs what only this card has."""
    if not vars(card):
        import pytest  # a WebUI on the simulated GPU has none

        pytest.skip("needs the simulated GPU")


@contextlib.contextmanager
def ahead(stream):
    """Meanwhile this stream does its work at once, and the default stream is one of those that run late."""
    torch.cuda.synchronize()
    card.prompt_stream.value = stream.cuda_stream
    try:
        yield
    finally:
        torch.cuda.synchronize()
        card.prompt_stream.value = 0


def _report_memory():
    def statistics(*_, **__):
        kinds = ("active", "active_bytes", "allocated_bytes", "reserved_bytes")
        moments = {"current": card.used.value, "peak": card.peak.value}
        found = {f"{kind}.all.{moment}": count for kind in kinds for moment, count in moments.items()}
        return found | {f"{kind}.all.current": card.used.value - card.idle.value for kind in kinds[:-1]}

    torch.cuda.memory_stats = torch.cuda.memory.memory_stats = statistics
    torch.cuda.mem_get_info = lambda *_: (max(card.cap.value - card.used.value, 0), card.cap.value)
    torch.cuda.reset_peak_memory_stats = lambda *_: setattr(card.peak, "value", card.used.value)


def _attention_with_sums(q, k, v, scale):
    """The CPU has no such kernel. Its scores do not count as the card's memory."""
    scores = q.cpu().float() @ k.cpu().float().mT * scale
    return (scores.softmax(3) @ v.cpu().float()).to(q), scores.logsumexp(3, keepdim=True).to(q.device)


def _host_generator(cls, device="cpu"):
    """The CPU's kernels draw the card's numbers."""
    return torch._C.Generator.__new__(cls, "cpu")


def _clone_storage(storage):
    """Torch's own would ask the real card's allocator."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()
