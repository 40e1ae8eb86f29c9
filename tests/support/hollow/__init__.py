"""A card that computes nothing, and takes over the process for good.

Its tensors really have the device "cuda", so autocast, the dispatcher and FastNorm's CUDA branch run as on a real one.
"""

import ctypes
import types
import warnings
from pathlib import Path

import torch

from lib_patch.runtime.cuda import driver, self_check

from .. import native


def install():
    """Return its count of launches."""
    home, abi = Path(torch.__file__).parent, int(torch._C._GLIBCXX_USE_CXX11_ABI)
    source = f"// torch {torch.__version__}\n{Path(__file__).with_name('card.cpp').read_text()}"
    flags = ["-std=c++20", "-O1", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{home}/include"]
    file = native.build(source, *flags, f"-L{home}/lib", "-lc10", "-ltorch_cpu")
    warnings.simplefilter("ignore")  # torch says that kernels are overridden
    library = ctypes.CDLL(str(file))
    torch.cuda._initialized, torch.cuda.is_available, torch.cuda.current_device = True, lambda: True, lambda: 0
    torch.cuda.get_device_properties = lambda _=0: types.SimpleNamespace(name="Hollow RTX", major=8, minor=9)
    torch._C._cuda_getCurrentRawStream = abs
    driver.LIBRARY, self_check.require_pass = str(file), lambda *_, **__: None
    return ctypes.c_long.in_dll(library, "launches")
