"""Numba's cache, on a toy kernel."""

import ctypes
import sys

import numba
import pytest

from lib_patch.runtime.cpu import jit
from support import models

TOY = "import math\ndef toy(x):\n    return math.sin(x) + x\n"


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [("*.nbc", lambda data: data[:600] + bytes(4096) + data[4696:]), ("*.nb?", lambda data: data[:100])],
    ids=["zeros in the machine code", "cut short"],
)
def test_cache_is_used_and_repaired(tmp_path, capsys, pattern, damage):
    (folder := tmp_path / "a b" / "模型é").mkdir(parents=True)
    (folder / "toy.py").write_text(TOY)

    def was_cached(digest=b"sources"):
        compiled = jit.compile_c_function(toy, numba.float64(numba.float64), name="toy", digest=digest)
        assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(compiled.address)(0) == 0
        assert capsys.readouterr().err.count("FastNorm: building the CPU's toy kernel") == 1 - compiled.cache_hits
        return compiled.cache_hits == 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "toy.kernel", module := models.imported(folder / "toy.py", "toy.kernel"))
        toy = module.toy
        assert [was_cached(), was_cached()] == [False, True]
        for file in folder.rglob(pattern):
            file.write_bytes(damage(file.read_bytes()))
        assert [was_cached(), was_cached()] == [False, True]
        assert [was_cached(b"an update"), was_cached(b"an update"), was_cached()] == [False, True, False]
