"""Find NVRTC, the CUDA compiler library that comes with torch, and compile with it."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import torch

from .errors import CudaError

# Without --ftz, every exponential costs three more instructions, for results below 1e-38.
OPTIONS = ("--std=c++17", "--ftz=true", "--ptxas-options=-v")
_PACKAGE_FOLDERS = ("cuda_nvrtc/lib", "cuda_nvrtc/bin", "cu*/lib", "cu*/bin/x86_64")  # under site-packages/nvidia
_OUTPUTS = ("CUBIN", "PTX", "ProgramLog")
_SIGNATURES: dict[str, tuple[type, ...]] = {
    "nvrtcVersion": (POINTER(c_int), POINTER(c_int)),
    "nvrtcGetNumSupportedArchs": (POINTER(c_int),),
    "nvrtcGetSupportedArchs": (POINTER(c_int),),
    "nvrtcCreateProgram": (POINTER(c_void_p), c_char_p, c_char_p, c_int, c_void_p, c_void_p),
    "nvrtcCompileProgram": (c_void_p, c_int, POINTER(c_char_p)),
    "nvrtcDestroyProgram": (POINTER(c_void_p),),
    **{f"nvrtcGet{output}Size": (c_void_p, POINTER(c_size_t)) for output in _OUTPUTS},
    **{f"nvrtcGet{output}": (c_void_p, c_char_p) for output in _OUTPUTS},
}


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    log: str


class Nvrtc:
    def __init__(self, file: Path) -> None:
        self.file = file
        for builtins in _files_in(file.parent, builtins=True):  # NVRTC asks for it by bare name, and would not find it
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(str(file))
        self._library.nvrtcGetErrorString.restype = c_char_p
        for function, argtypes in _SIGNATURES.items():
            getattr(self._library, function).argtypes = argtypes

        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = (major.value, minor.value)
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        archs = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", archs)
        self.archs: list[int] = sorted(archs)

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def arch_for(self, card_arch: int) -> int:
        """Return the architecture to compile for. A cubin also runs on later cards of its own generation."""
        usable = [arch for arch in self.archs if arch // 10 == card_arch // 10 and arch <= card_arch]
        if not usable:
            raise CudaError(f"{self} has no sm_{card_arch}; it covers sm_{self.archs[0]} to sm_{self.archs[-1]}")
        return usable[-1]

    def compile(self, source: str, name: str, arch: int) -> Compiled:
        options = [f"--gpu-architecture=sm_{arch}", *OPTIONS]
        if self.version >= (12, 9):
            options.append("--no-cache")  # its own cache starts the driver, and returns no register counts
        program = c_void_p()
        self._call("nvrtcCreateProgram", byref(program), source.encode(), name.encode(), 0, None, None)
        try:
            packed = (c_char_p * len(options))(*(option.encode() for option in options))
            status = self._library.nvrtcCompileProgram(program, len(options), packed)
            log = self._text(program, "ProgramLog")
            if status:
                cause = next((line for line in log.splitlines() if "error" in line), self._describe(status))
                raise CudaError(f"{self} could not compile {name}: {cause}\n{log}")
            return Compiled(self._output(program, "CUBIN"), self._text(program, "PTX"), log)
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _output(self, program: c_void_p, output: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{output}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{output}", program, buffer)
        return buffer.raw

    def _text(self, program: c_void_p, output: str) -> str:
        return self._output(program, output).rstrip(b"\0").decode(errors="replace")

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CudaError(f"{function} gave {self._describe(status)}")

    def _describe(self, status: int) -> str:
        return self._library.nvrtcGetErrorString(status).decode()


@functools.cache
def load() -> Nvrtc:
    """Return the first NVRTC of torch's own CUDA generation, which the driver is known to accept, or else any other."""
    usable, problem = [], "NVRTC was not found beside torch"
    for file in (file for folder in _folders() for file in _files_in(folder)):
        try:
            usable.append(Nvrtc(file))
        except (OSError, AttributeError, CudaError) as error:  # AttributeError: older than 11.2
            problem = f"NVRTC could not be loaded: {error}"
            continue
        if str(usable[-1].version[0]) == (torch.version.cuda or "").partition(".")[0]:
            return usable[-1]
    if not usable:
        raise CudaError(problem)
    return usable[0]


def _folders() -> Iterator[Path]:
    """Yield the folders where torch's wheels, NVIDIA's wheels, conda and the toolkit put NVRTC."""
    torch_folder = Path(torch.__file__).parent
    yield torch_folder / "lib"
    for packages in dict.fromkeys([torch_folder.parent, *map(Path, sys.path)]):
        yield from (folder for pattern in _PACKAGE_FOLDERS for folder in _matches(packages / "nvidia", pattern))
    for prefix in (sys.prefix, os.environ.get("CUDA_PATH", "/usr/local/cuda")):
        yield from (Path(prefix, folder) for folder in ("lib", "lib64", "bin", "bin/x64", "Library/bin"))


def _files_in(folder: Path, *, builtins: bool = False) -> list[Path]:
    """Return NVRTC's libraries in a folder, without their `.alt` variants.

    Their names vary: nvrtc64_120_0.dll, libnvrtc.so.13, libnvrtc-b51b459d.so.12.
    """
    files = _matches(folder, "nvrtc*.dll") + _matches(folder, "libnvrtc*.so*")
    return [file for file in files if ".alt." not in file.name and ("builtins" in file.name) == builtins]


def _matches(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:  # a folder that we may not read
        return []
