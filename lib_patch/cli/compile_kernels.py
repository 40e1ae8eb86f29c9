"""Compile the CUDA kernels to .cubin files, and print their registers and spills. Needs no GPU."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from ..ops.registry import OPERATIONS
from ..runtime.cuda import nvrtc
from ..runtime.cuda.errors import CudaError
from ..runtime.cuda.program import Program
from .arguments import UsageError, blaming


class Resources(NamedTuple):
    registers: int
    shared_bytes: int
    stack_bytes: int
    spilled_bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", type=_arch, nargs="+", required=True, metavar="sm_NN", help="such as sm_61 sm_86")
    parser.add_argument("--out", type=Path, default=Path("build"), metavar="DIR", help="(default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    try:
        compiler = nvrtc.load()
    except CudaError as error:
        raise UsageError(f"{error}. It comes with torch's CUDA builds.") from error
    with blaming("--out"):
        arguments.out.mkdir(parents=True, exist_ok=True)
    for arch in arguments.arch:
        for operation in OPERATIONS.values() if arch in compiler.archs else ():
            _compile(compiler, operation.on_cards.program, arch, arguments.out)
    if missing := [arch for arch in arguments.arch if arch not in compiler.archs]:
        raise UsageError(f"--arch: {compiler} has no {_names(missing)}. It has {_names(compiler.archs)}.")


def _compile(compiler: nvrtc.Nvrtc, program: Program, arch: int, folder: Path) -> None:
    compiled = compiler.compile(program.source(), program.file.name, arch)
    file = folder / f"{program.file.stem}.sm_{arch}.cubin"
    with blaming("--out"):
        file.write_bytes(compiled.cubin)
    print(f"{file} ({compiler})\n  {'kernel':<26}", *(f"{name.replace('_', ' '):>13}" for name in Resources._fields))
    for kernel, used in sorted(resources(compiled.log).items()):
        print(f"  {kernel:<26}", *(f"{amount:>13}" for amount in used))


def resources(log: str) -> dict[str, Resources]:
    """Return what the log of ptxas says that each kernel uses. The log leaves out shared memory where there is none."""
    _, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    phrases = ("registers", "bytes smem", "bytes stack frame", "bytes spill")
    return {
        kernel: Resources(*(sum(map(int, re.findall(rf"(\d+) {phrase}", text))) for phrase in phrases))
        for kernel, text in zip(parts[::2], parts[1::2], strict=True)
    }


def _names(archs: list[int]) -> str:
    return " ".join(f"sm_{arch}" for arch in archs)


def _arch(text: str) -> int:
    if not re.fullmatch(r"sm_\d{2,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form sm_86")
    return int(text.removeprefix("sm_"))
