"""Run by the WebUI at each start, in a process of its own."""

import contextlib
import importlib
import runpy
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

import launch

ROOT = Path(__file__).resolve().parent


def add_numba() -> None:
    """Stock A1111 already has it."""
    if launch.is_installed("numba"):
        return
    # Numba needs only llvmlite and numpy. The pin makes pip choose a Numba that suits the host's numpy.
    try:
        launch.run_pip(f"install numba numpy=={metadata.version('numpy')}", "Numba for FastNorm")
    except (RuntimeError, metadata.PackageNotFoundError):
        print("FastNorm: Numba could not be installed, so CPU runs use torch's own group norm.")


def driver_version() -> str | None:
    """The runtime's modules go by another package's name here, as importing ours would import torch."""
    sys.modules["fastnorm_runtime"] = package = ModuleType("fastnorm_runtime")
    package.__path__ = [str(ROOT / "lib_patch/runtime")]
    with contextlib.suppress(RuntimeError):  # there is none
        return importlib.import_module("fastnorm_runtime.cuda.driver").version()
    return None


def check_cards() -> None:
    """Build and check the CUDA kernels now, and not at the first picture. Later starts do not even import torch."""
    cache = runpy.run_path(str(ROOT / "lib_patch/runtime/cuda/cache.py"))
    setting = sys.executable, metadata.version("torch"), driver_version(), cache["source_digest"]()
    stamp = cache["name"]("installed", *setting)
    if cache["read"](stamp) or not cache["keeps"]("probe"):  # done before, or its result would be lost
        return
    sys.path.insert(0, str(ROOT))
    import torch

    from lib_patch.ops.registry import OPERATIONS
    from lib_patch.patching.vae import runner
    from lib_patch.runtime.cuda import self_check

    is_final = True
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        reasons = {name: operation.obstacle(device, torch.float16) for name, operation in OPERATIONS.items()}
        if not any(reasons.values()):  # or else it is checked when it first runs
            reasons[runner.CHECK] = self_check.obstacle(device, runner.CHECK)
        for name, reason in reasons.items():
            is_final &= not (reason and self_check.may_pass_later(reason.partition("self-check")[2]))
            line = f"FastNorm: {name} on cuda:{index}: {reason or 'the CUDA kernel passed its self-check'}."
            print(line.encode("ascii", "replace").decode())  # the host reads this pipe as UTF-8, whatever its code page
    if is_final:  # only now, so that an interrupted check runs again
        cache["write"](stamp, b"done")


if not getattr(launch.args, "skip_install", False):  # SD.Next has no arguments here
    add_numba()
    check_cards()
