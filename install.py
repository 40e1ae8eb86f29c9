"""Install FastNorm's packages and build its kernels.

The WebUI runs this file at each start, and ComfyUI's Manager runs it once, in a process of its own.
"""

import contextlib
import importlib
import runpy
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

try:
    import launch
except ImportError:  # ComfyUI's Manager has installed requirements.txt by now
    launch = None

ROOT = Path(__file__).resolve().parent


def add_numba() -> None:
    """Install Numba if it is missing. Stock A1111 already has it."""
    if launch.is_installed("numba"):
        return
    # Numba needs only llvmlite and numpy. The pin makes pip choose a Numba that suits the host's numpy.
    try:
        launch.run_pip(f"install numba numpy=={metadata.version('numpy')}", "Numba for FastNorm")
    except (RuntimeError, metadata.PackageNotFoundError):
        print("FastNorm: Numba could not be installed, so CPU runs use torch's own group norm.")


def add_nvml() -> None:
    """Install NVIDIA's package for NVML. On Windows only NVML knows what other programs have taken of the card."""
    if not launch.is_installed("pynvml") and driver_version():
        try:
            launch.run_pip("install nvidia-ml-py", "nvidia-ml-py for FastNorm")
        except RuntimeError:
            print("FastNorm: nvidia-ml-py could not be installed, so other programs' use of the card may be missed.")


def add_markdown() -> None:
    """Install the package with which the panel's links show the manual. Forge already has it."""
    if not launch.is_installed("markdown_it"):
        try:
            launch.run_pip("install markdown-it-py", "markdown-it-py for FastNorm")
        except RuntimeError:
            print("FastNorm: markdown-it-py could not be installed, so the panel's links to the manual will not open.")


def driver_version() -> str | None:
    """Return the version of NVIDIA's driver, or None without one.

    The runtime's modules go by another package's name here, as importing `lib_patch` would import torch.
    """
    sys.modules["fastnorm_runtime"] = package = ModuleType("fastnorm_runtime")
    package.__path__ = [str(ROOT / "lib_patch/runtime")]
    with contextlib.suppress(RuntimeError):  # there is none
        return importlib.import_module("fastnorm_runtime.cuda.driver").version()
    return None


def say(line: str) -> None:
    print(f"FastNorm: {line}".encode("ascii", "replace").decode())  # the host reads this pipe as UTF-8 on any console


def say_now(line: str) -> None:
    """Write a line of progress straight to the console, since the host holds back all that we print until we end."""
    with contextlib.suppress(OSError), open("CONOUT$" if sys.platform == "win32" else "/dev/tty", "w") as console:
        print(f"FastNorm: {line}", file=console)


def prepare_kernels() -> None:
    """Build the kernels now, and not at the first picture. Later starts do not even import torch."""
    cache = runpy.run_path(str(ROOT / "lib_patch/runtime/cuda/cache.py"))
    setting = sys.executable, ROOT, metadata.version("torch"), driver_version(), cache["source_digest"]()
    stamp = cache["name"]("installed", *setting)
    if cache["read"](stamp) or not cache["keeps"]("probe"):  # done before, or its result would be lost
        return
    sys.path.insert(0, str(ROOT))
    import torch

    if not torch.cuda.device_count():
        build_for_the_cpu()
    elif not check_cards():
        return
    cache["write"](stamp, b"done")  # only now, so that an interrupted run is repeated


def check_cards() -> bool:
    """Run the self-checks on every card, and return whether their verdicts are final."""
    import torch

    from lib_patch import runner
    from lib_patch.ops.registry import OPERATIONS
    from lib_patch.patching import replay
    from lib_patch.runtime.cuda import cudnn_attention, self_check

    say_now("building and checking the kernels for your card. This happens once.")
    is_final = True
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        reasons = {name: operation.obstacle(device, torch.float16) for name, operation in OPERATIONS.items()}
        if not any(reasons.values()):  # or else it is checked when it first runs
            rewrites = [runner.CHECK, runner.STREAM_CHECK, replay.CHECK]
            rewrites += [cudnn_attention.CHECK] * cudnn_attention.is_wanted(device)
            reasons |= {name: self_check.obstacle(device, name) for name in rewrites}
        for name, reason in reasons.items():
            is_final &= not (reason and self_check.may_pass_later(reason.partition("self-check")[2]))
            say(f"{name} on cuda:{index}: {reason or 'the CUDA kernel passed its self-check'}.")
    return is_final


def build_for_the_cpu() -> None:
    """Build the CPU's kernels in both precisions, as half mode can be switched at any time.

    A kernel that fails here is tried again at its first use.
    """
    import torch

    from lib_patch.ops.registry import CPU_KERNELS

    reasons = set()
    for number, (name, prepare) in enumerate(CPU_KERNELS.items(), 1):
        say_now(f"building the CPU's kernels, once: {number} of {len(CPU_KERNELS)} ({name}).")
        reasons |= {prepare(torch.device("cpu"), dtype) for dtype in (torch.float32, torch.float16)}
    say("; ".join(filter(None, reasons)) or f"the CPU's {len(CPU_KERNELS)} kernels are built.")


if launch is None:
    prepare_kernels()
elif not getattr(launch.args, "skip_install", False):  # SD.Next has no arguments here
    add_numba()
    add_nvml()
    add_markdown()
    prepare_kernels()
