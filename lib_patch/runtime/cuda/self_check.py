"""Trust the kernels on a card only after a subprocess has tried them. A crash there cannot reach the WebUI."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from .. import notices
from . import cache, cards, driver, nvrtc
from .cards import Card
from .errors import CudaError

PASSED = "passed"
REPORT = "FastNorm's self-check: "  # starts the subprocess's last line
TIME_LIMIT = 300

_ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the subprocess inherits them
_KILLED = (-2, -9, -15, 0xC000013A)  # Ctrl+C, the out-of-memory killer, a shutdown; Ctrl+C on Windows
# Verdicts that are not kept: a machine that is full or busy may be free at the next start.
# Windows words its errors in the user's language, so those go by number: out of memory, or the paging file too small.
_PASSING_TROUBLES = (
    *("out of memory", "memoryerror", "unavailable", "no answer", "killed"),
    *("alloc failed", "allocation failed", "not initialized"),  # cuBLAS and cuDNN, on a card that is full
    *(f"[winerror {number}]" for number in (8, 14, 1450, 1455)),
)

# The search path goes by argument, as the embedded Python of one-click installs ignores PYTHONPATH.
_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv[1])"
_MAIN = "from lib_patch.self_checks.on_card import main; main(int(sys.argv[2]), sys.argv[3])"


def require_pass(card: Card, operation: str, *, afresh: bool = False) -> None:
    """Raise CudaError unless the operation passes its self-check.

    The verdict is kept for this kind of card, this driver, this compiler, this torch and this source. `afresh` ignores
    a kept verdict.
    """
    compiler = nvrtc.load()
    compiler.arch_for(card.arch)
    setting = (card.name, card.arch, driver.version(), compiler.version, cache.source_digest())
    name = cache.name("verdict", operation, *setting, str(torch.__version__), *map(os.environ.get, _ALLOCATOR_SETTINGS))
    kept = None if afresh else cache.read(name)
    verdict = _try_in_subprocess(card, operation) if kept is None else kept.decode()
    if kept is None and not may_pass_later(verdict):
        cache.write(name, verdict.encode())
    if verdict != PASSED:
        raise CudaError(f"the self-check of {operation} failed: {verdict}")


@functools.cache
def obstacle(device: torch.device, name: str) -> str | None:
    """Return why a rewrite with no kernel of its own may not run on this device, or None.

    Only NVIDIA cards are checked.
    """
    try:
        if card := cards.nvidia(device):
            require_pass(card, name)
    except Exception as error:
        notices.post(name, f"{notices.one_line(error)}, so FastNorm does without that.")
        return notices.one_line(error)
    return None


def may_pass_later(verdict: str) -> bool:
    return any(sign in verdict.lower().replace("_", " ") for sign in _PASSING_TROUBLES)


def _try_in_subprocess(card: Card, operation: str) -> str:
    notices.say(f"building and checking {operation} for the {card.name}, once.")
    search_path = [str(Path(__file__).parents[3]), *map(str, sys.path)]
    command = [sys.executable, "-c", f"{_BOOT}; {_MAIN}", json.dumps(search_path), str(card.index), operation]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        return f"no answer in {TIME_LIMIT} s"
    for line in result.stdout.decode(errors="replace").splitlines():
        if line.startswith(REPORT):
            return json.loads(line.removeprefix(REPORT))
    if result.returncode in _KILLED:
        return "its process was killed"
    last_words = result.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"its process ended with status {result.returncode}", *last_words])
