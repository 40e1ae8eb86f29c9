"""Give torch a "cuda" device with no card behind it. That takes over the process for good."""

import contextlib
import ctypes
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch

from lib_patch.runtime import parking

from . import native

OLDEST_TORCH = "2.7"
pinned = {}
"""The bytes at each address."""


def plug_in(kernels, name, arch, memory=0):
    """`kernels` is the C++ file that follows device.h. Return its library."""
    home, abi = Path(torch.__file__).parent, int(torch._C._GLIBCXX_USE_CXX11_ABI)
    source = f"// torch {torch.__version__}\n{Path(__file__).with_suffix('.h').read_text()}{kernels.read_text()}"
    flags = ["-std=c++20", "-O1", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{home}/include"]
    file = native.build(source, *flags, f"-L{home}/lib", "-lc10", "-ltorch_cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that kernels are overridden
        library = ctypes.CDLL(str(file))
    properties = SimpleNamespace(name=name, major=arch // 10, minor=arch % 10, total_memory=memory)
    answer(is_available=True, device_count=1, current_device=0, get_device_properties=properties)
    answer(get_per_process_memory_fraction=1.0, empty_cache=None)
    torch.cuda._initialized, torch._C._cuda_getCurrentRawStream = True, abs
    _second_stream()
    return library


def _second_stream():
    """Its copies are over at once, and pinning does nothing but count."""
    stream = SimpleNamespace(
        **dict.fromkeys(("wait_stream", "wait_event", "record_event", "synchronize"), lambda *_: 0)
    )
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, _: pinned.update({address: size}) or 0, cudaHostUnregister=pinned.pop
    )
    parking.torch = type("Torch", (), {"__getattr__": lambda _, name: getattr(torch, name)})()
    parking.torch.cuda = SimpleNamespace(
        Stream=lambda _: stream, current_stream=lambda _: stream, stream=contextlib.nullcontext, cudart=lambda: runtime
    )


def answer(**constants):
    """Have these functions of `torch.cuda` return a constant."""
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
