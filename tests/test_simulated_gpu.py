"""The CUDA branch with values, on the simulated GPU. That takes over its process, so it gets one of its own."""

import subprocess
import sys

import pytest
import torch

from support import ROOT, device, emulator

pytestmark = pytest.mark.skipif(torch.__version__ < device.OLDEST_TORCH, reason="the simulated GPU needs a newer torch")
AS_A_CARD = """
import pytest, torch
from support import simulated_gpu

x = torch.arange(6.0).view(2, 3).cuda()
assert (x.device.type, simulated_gpu.card.used.value, (x @ x.T).tolist()) == ("cuda", 24, [[5, 14], [14, 50]])
with torch.autocast("cuda"):
    assert ((x @ x.T).dtype, x.half().softmax(0).dtype) == (torch.float16, torch.float32)
for bad, words in ((lambda: x.half() @ x.T, "mixes"), (lambda: x + x.cpu(), "same device")):
    with pytest.raises(RuntimeError, match=words):
        bad()
with pytest.raises(torch.cuda.OutOfMemoryError):
    x.new_empty(2**28)
assert torch.cuda.get_device_name() == "NVIDIA GeForce GTX 1660"

from lib_patch.ops.registry import OPERATIONS
assert OPERATIONS["geglu"].obstacle(x.device, torch.float16) is None  # which runs the self-check
"""


def test_the_card_and_every_mode_on_it(tmp_path):
    """One test, so that two workers do not both build the card."""
    emulator.stand_in()
    (program := tmp_path / "program.py").write_text(AS_A_CARD)
    subprocess.run(
        [sys.executable, ROOT / "tools/simulated_gpu.py", "--card", "GTX 1660", "--gigabytes", "1", program], check=True
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--simulated-gpu",
        "-m",
        "gpu and not full",
        "tests/patching/test_card_modes.py",
    ]
    command += [
        "tests/record/test_ladder.py",
        "tests/patching/test_unknown_code.py",
        "tests/patching/test_upscalers.py",
    ]
    command += ["tests/patching/test_filters.py", "tests/runtime/test_parking.py", "tests/runtime/test_graphs.py"]
    command += [f"tests/patching/test_{name}.py" for name in ("replay", "replay_arguments", "cudnn_attention")]
    command += ["-k", "not queued"]
    result = subprocess.run([*command, "--basetemp", tmp_path / "inner"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout
