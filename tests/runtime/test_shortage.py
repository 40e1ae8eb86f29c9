"""How much memory is really free, and how the libraries say that it has run out."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import torch

from lib_patch.runtime import shortage
from support import ROOT

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")
SURE = [
    "CUDA out of memory. Tried to allocate 2.00 GiB",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuLaunchKernel gave CUDA_ERROR_OUT_OF_MEMORY",
    "bad allocation",
    "std::bad_alloc",
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory: you tried to allocate 1 bytes.",
    "miopenStatusAllocFailed",
    "hipErrorOutOfMemory",
    "MPS backend out of memory",
    "Invalid buffer size: 16.00 GB",
    "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    "Could not allocate tensor with 8 bytes. There is not enough GPU video memory available!",
]
UNSURE = ["FIND was unable to find an engine", "CUBLAS_STATUS_NOT_INITIALIZED", "could not create a primitive"]


@pytest.mark.parametrize("text", [*SURE, *UNSURE, "an illegal memory access was encountered"])
def test_each_librarys_words(text):
    found = [shortage.has_run_out(RuntimeError(text), surely=surely) for surely in (False, True)]
    assert found == [text in SURE + UNSURE, text in SURE]


V2 = {"memory.max": "9000000", "memory.current": "8000000", "memory.stat": "anon 5\ninactive_file 2000000\n"}
V1 = {"memory.limit_in_bytes": "9000000", "memory.usage_in_bytes": "6000000", "memory.stat": "cache 0\n"}
CGROUPS = {
    "a container": ("0::/", "", V2),
    "a limit further up": ("0::/user.slice/webui.scope", "user.slice", V2),
    "version 1, with the host's path": ("5:cpu:/docker/ab\n4:memory:/docker/ab", "memory", V1),
}


@on_linux
@pytest.mark.parametrize(("own", "folder", "files"), CGROUPS.values(), ids=CGROUPS)
def test_a_cgroup(own, folder, files, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()} | {"proc/self/cgroup": own}
    for name, text in {"sys/fs/cgroup/user.slice/webui.scope/memory.max": "max", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(shortage, "SYSTEM", tmp_path)
    room = shortage.room(CPU)
    assert (room.free, room.limit) == (3e6, "the container's limit of 9 MB")


UNDER_A_LIMIT = """
import resource, psutil, torch, lib_patch
from support import models
torch.set_grad_enabled(False)
model, (z,) = models.vae("Decoder", ch_mult=(1, 2, 2, 2))
expected = model(z := torch.randn(1, 4, 16, 16))
lib_patch.apply(model)
limit = psutil.Process().memory_info().vms + 300 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
try:
    model(torch.randn(1, 4, 256, 256))
    raise SystemExit("it must not fit")
except torch.cuda.OutOfMemoryError as error:
    assert f"the address-space limit of {limit / 1e6:.0f} MB has" in str(error), error
models.assert_same(model(z), expected)
"""


@on_linux
def test_under_an_address_space_limit():
    subprocess.run([sys.executable, "-c", UNDER_A_LIMIT], cwd=ROOT / "tests", check=True, timeout=300)


@pytest.fixture
def cuda(monkeypatch):
    """Of 8000 bytes, torch has 1000 in tensors, 300 in gaps and 700 in its cache."""
    sizes = {"reserved": 2000, "allocated": 1000, "inactive_split": 300}
    answers = {
        "memory_stats": lambda _: {f"{kind}_bytes.all.current": size for kind, size in sizes.items()},
        "mem_get_info": lambda _: (5000, 8000),
        "get_per_process_memory_fraction": lambda _: 1.0,
        "memory_reserved": mock.Mock(side_effect=lambda _: sizes["reserved"]),
        "empty_cache": lambda: sizes.update(reserved=1300),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer, raising=False)
    return sizes


def test_a_card_has_its_cache_free_but_not_its_gaps_nor_more_than_its_share(cuda, monkeypatch):
    monkeypatch.setattr(shortage, "_spills", lambda: False)
    assert shortage.room(CUDA) == (5700, 6000, "the card")
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 0.5)
    assert shortage.room(CUDA) == (3000, 3000, "this program's share of the card")


def test_on_windows_other_programs_count_but_are_no_reason_to_refuse(card, cuda, monkeypatch):
    monkeypatch.setattr(shortage, "_spills", lambda: True)
    monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=[None, pynvml.NVMLError(12)]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByPciBusId", {b"0000:64:00.0": 1500}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda free: SimpleNamespace(free=free))
    assert shortage.room(CUDA).free == 2200
    room = shortage.room(CUDA)
    assert (room.free, room.most > 10**6) == (5700, True)


def test_the_cache_is_emptied_only_when_the_card_could_fill(cuda):
    ceiling = shortage.Ceiling(CUDA, 5700)
    for size in (2000, 2000):
        ceiling.make_room(size)
        cuda["reserved"] += size
    assert torch.cuda.memory_reserved.call_count == 0
    ceiling.make_room(1500)
    assert cuda["reserved"] == 1300
