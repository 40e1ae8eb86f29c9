"""A card that computes nothing.

Its tensors really have the device "cuda", so autocast, the dispatcher and FastNorm's CUDA branch run as on a real one.
"""

import ctypes
from pathlib import Path
from types import SimpleNamespace

from lib_patch.runtime.cuda import driver, self_check

from .. import device


def install():
    """Return its counters, each with a `value`: `launches`, and the bytes `used` and their `peak`."""
    library = device.plug_in(Path(__file__).with_name("card.cpp"), "Hollow RTX", 89)
    driver.LIBRARY, self_check.require_pass = library._name, lambda *_, **__: None
    device.answer(
        mem_get_info=(2**40,) * 2, memory_stats={"active_bytes.all.current": 0, "reserved_bytes.all.current": 0}
    )
    return SimpleNamespace(**{name: ctypes.c_long.in_dll(library, name) for name in ("launches", "used", "peak")})
