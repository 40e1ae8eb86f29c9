"""A card that computes nothing.

Its tensors really have the device "cuda", so autocast, the dispatcher and FastNorm's CUDA branch run as on a real one.
"""

import ctypes
from pathlib import Path

from lib_patch.runtime.cuda import driver, self_check

from .. import device


def install():
    """Return its count of launches."""
    library = device.plug_in(Path(__file__).with_name("card.cpp"), "Hollow RTX", 89)
    driver.LIBRARY, self_check.require_pass = library._name, lambda *_, **__: None
    return ctypes.c_long.in_dll(library, "launches")
