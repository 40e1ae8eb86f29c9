"""Compile a .cu file to a cubin, which is a card's machine code, and load the cubin onto a card."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from ..operands import KINDS
from . import cache, driver, nvrtc
from .cards import Card

THREADS = 256  # in every block
_COMMON = {"THREADS": THREADS, **dict(zip(("FP32", "FP16", "BF16"), KINDS.values(), strict=True))}


def name_of(step: str, dtype: torch.dtype, *form: str) -> str:
    """Return a kernel's name, as the sources' macros spell it."""
    return "_".join([step, str(dtype).removeprefix("torch."), *form])


@dataclass(frozen=True)
class Program:
    file: Path
    """The source file, which is named after its operation."""
    constants: Mapping[str, int]
    """The numbers that the source and its launcher must agree on. Each becomes a macro."""
    kernels: tuple[str, ...]

    def source(self) -> str:
        """Return the source with its headers pasted in, so that NVRTC opens no file and no odd path can trip it."""
        defines = "".join(f"#define {name} {value}\n" for name, value in {**_COMMON, **self.constants}.items())
        return defines + re.sub(
            r'^#include "(.+)"$', lambda match: self._read(match[1]), self._read(self.file.name), flags=re.M
        )

    def _read(self, name: str) -> str:
        """Read the source or a header. A header lies beside the source, or in this folder if operations share it."""
        own = self.file.with_name(name)
        return (own if own.exists() else Path(__file__).with_name(name)).read_text(encoding="utf-8")

    def cubin(self, arch: int) -> bytes:
        compiler, source = nvrtc.load(), self.source()
        name = cache.name("cubin", source, nvrtc.OPTIONS, compiler.version, arch)
        cubin = cache.read(name)
        if cubin is None:
            cubin = compiler.compile(source, self.file.name, arch).cubin
            cache.write(name, cubin)
        return cubin

    def load(self, card: Card) -> driver.Module:
        return driver.Module(card.index, self.cubin(nvrtc.load().arch_for(card.arch)), self.kernels)
