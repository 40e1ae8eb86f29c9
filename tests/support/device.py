"""Give torch a "cuda" device with no card behind it. That takes over the process for good."""

import ctypes
import sys
import warnings
from pathlib import Path
from types import FunctionType, SimpleNamespace

import torch

from . import native, streams

OLDEST_TORCH = "2.7"
pinned = {}
"""The bytes at each address."""


def plug_in(kernels, name, arch, memory=0):
    """`kernels` are the C++ files that follow device.h. Return their library."""
    home, abi = Path(torch.__file__).parent, int(torch._C._GLIBCXX_USE_CXX11_ABI)
    files = Path(__file__).with_suffix(".h"), *kernels
    source = f"// torch {torch.__version__}\n" + "".join(file.read_text() for file in files)
    flags = ["-std=c++20", "-O1", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{home}/include"]
    file = native.build(source, *flags, f"-L{home}/lib", "-lc10", "-ltorch_cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that kernels are overridden
        library = ctypes.CDLL(str(file))
    properties = SimpleNamespace(name=name, major=arch // 10, minor=arch % 10, total_memory=memory)
    answer(get_rng_state=None, set_rng_state=None)
    answer(is_available=True, device_count=1, current_device=0, get_device_properties=properties)
    answer(get_per_process_memory_fraction=1.0, get_allocator_backend="native")
    answer(_exchange_device=0, _maybe_exchange_device=0)
    torch.cuda._initialized = True
    streams.install(library)
    for name in ("synchronize", "is_current_stream_capturing"):
        setattr(torch.cuda, name, as_torchs(getattr(torch.cuda, name)))
    _count_pinning()
    return library


def _count_pinning():
    def pin(address, size, _):
        pinned[address] = size
        return 0

    answer(cudart=SimpleNamespace(cudaHostRegister=pin, cudaHostUnregister=lambda address: 0 * pinned.pop(address)))


def answer(**constants):
    """Have these functions of `torch.cuda` return a constant."""
    for name, value in constants.items():
        setattr(torch.cuda, name, as_torchs(lambda *_, value=value, **__: value))


def as_torchs(function):
    """To a trace of Python's calls, this is a function of torch's that goes straight into native code."""

    def call(*args, **kwargs):
        if not callable(profile := sys.getprofile()):
            return function(*args, **kwargs)
        try:
            sys.setprofile(None)
            return function(*args, **kwargs)
        finally:
            sys.setprofile(profile)

    scope = {"__name__": "torch.cuda", "sys": sys}
    return FunctionType(call.__code__, scope, closure=call.__closure__)
