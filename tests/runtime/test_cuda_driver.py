"""The driver calls, against the stand-in library."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

from lib_patch import ops
from lib_patch.ops.group_norm import cuda as group_norm
from lib_patch.ops.group_norm.cuda_tiles import Job
from lib_patch.ops.registry import OPERATIONS
from lib_patch.patching.rules.channels_last import pays_for
from lib_patch.runtime.cuda import driver
from lib_patch.runtime.cuda.errors import CudaError
from support import emulator
from support.reference import X, assert_near, check_norm, reference

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


def spell(ctype):
    if ctype in (ctypes.c_void_p, ctypes.c_char_p) or issubclass(ctype, ctypes._Pointer):
        return "pointer"
    return f"{'u' * (ctype(-1).value > 0)}int{8 * ctypes.sizeof(ctype)}"


@pytest.mark.parametrize("function", driver.SIGNATURES)
def test_signature_is_that_of_cuda_h(function):
    declared = emulator.stand_in().signature(function.encode()).decode().split()
    assert [spell(ctype) for ctype in driver.SIGNATURES[function]] == declared


class OnSecondCard(torch.Tensor):
    device = SECOND


def test_launches_on_the_tensors_card_and_its_current_stream(card):
    assert OPERATIONS["group_norm"].resolve("cuda", SECOND, X.dtype) == "cuda"
    check_norm()
    card.stream = 0xABCDEF123  # past 32 bits
    check_norm()
    arguments = (X.as_subclass(OnSecondCard), None, None, None, None, 4, 1e-5, False)
    y = group_norm.plan(*arguments)(*arguments)
    assert_near(y.as_subclass(torch.Tensor), reference(X, 4))
    assert [place for _, *place in card.launches()] == [[0, 0], [0, card.stream], [1, 1 << 40 | card.stream]]


@pytest.mark.parametrize("current", [None, 0, 1])
def test_the_threads_context_is_left_as_it_was(card, current):
    check_norm()
    context, afterwards = ctypes.c_void_p(), ctypes.c_void_p()
    if current is not None:
        card.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 100 + current)
        card.driver.cuCtxPushCurrent_v2(context)
    check_norm(backend="cpu")
    card.driver.cuCtxGetCurrent(ctypes.byref(afterwards))
    assert (afterwards.value, card.driver.context_depth()) == (context.value, current is not None)


def test_new_threads_at_once(card):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check_norm(backend="cpu"), range(20)))
    assert len(card.launches()) == 20


def test_a_new_shape_only_launches(card):
    check_norm()
    for function in ("cuInit", "cuModuleLoadData", "cuModuleGetFunction"):
        card.driver.plant_error(function.encode(), 999)
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.randn(3, 12, 70, 71).to(dtype)
        assert_near(ops.group_norm(x, 2, backend="cpu"), reference(x, 2))


@pytest.mark.parametrize(
    ("function", "code", "name"),
    [
        ("cuInit", 100, "error 100"),
        ("cuDevicePrimaryCtxRetain", 2, "CUDA_ERROR_OUT_OF_MEMORY"),
        ("cuModuleLoadData", 200, "CUDA_ERROR_INVALID_IMAGE"),
        ("cuModuleGetFunction", 500, "CUDA_ERROR_NOT_FOUND"),
        ("cuLaunchKernel", 701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
    ],
)
def test_a_refusal_falls_back_with_one_line(card, caplog, function, code, name):
    card.driver.plant_error(function.encode(), code)
    check_norm()
    card.driver.plant_error(function.encode(), 999)  # a second attempt would be reported
    check_norm()
    assert caplog.messages == [f"FastNorm: the CUDA kernel is unavailable ({function} gave {name}); using torch's own."]
    assert card.driver.context_depth() == 0
    with pytest.raises(RuntimeError, match=name):
        check_norm(backend="cpu")


@pytest.mark.parametrize("missing", driver._OPTIONAL)
def test_the_kernels_run_without_an_optional_function(card, monkeypatch, caplog, missing):
    class Older(ctypes.CDLL):
        def __getitem__(self, name):
            return super().__getitem__("no such function" if name == missing else name)

    monkeypatch.setattr(ctypes, "CDLL", Older)
    check_norm()
    assert (len(card.launches()), caplog.messages) == (1, [])
    assert "CUDA" in driver.version()
    card.driver.plant_error(b"cuDeviceGetPCIBusId", 2)
    with pytest.raises(CudaError, match="cuDeviceGetPCIBusId"):
        driver.bus_id(0)


def test_too_many_blocks_are_refused_not_wrapped(card):
    check_norm()
    with pytest.raises(CudaError, match="blocks"):
        group_norm.KERNELS.launcher(FIRST, [("fold", 2**32 + 1)])(bytes(Job()))


@pytest.mark.parametrize(("name", "hip"), [("AMD Radeon RX 7900 XTX [ZLUDA]", None), ("Some card", "6.2")])
def test_other_makers_cards_get_no_attempt(card, monkeypatch, capsys, name, hip):
    card.name = name
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(driver, "_library", None)
    check_norm()
    assert ("ROCm" if hip else "ZLUDA") in OPERATIONS["group_norm"].obstacle(FIRST, torch.float16)
    assert not pays_for(nn.Conv2d(2, 2, 3).half(), FIRST)
    assert capsys.readouterr().err.count("checking") == 0


@pytest.mark.parametrize("kind", ["mps", "xpu", "privateuseone"])
def test_other_devices_take_torchs_kernel(kind, caplog):
    assert OPERATIONS["group_norm"].resolve("auto", torch.device(kind), torch.float16) == "torch"
    assert caplog.messages == [f"FastNorm: there is no fused kernel for {kind} devices; using torch's own."]
    assert not pays_for(nn.Conv2d(2, 2, 3).half(), torch.device(kind))


@pytest.mark.parametrize(
    ("name", "arch", "dtype", "pays"),
    [
        ("NVIDIA GeForce RTX 3060", 86, torch.float16, True),
        ("NVIDIA GeForce RTX 3060", 86, torch.float8_e4m3fn, True),
        ("NVIDIA GeForce RTX 3060", 86, torch.float32, False),
        ("Tesla T4", 75, torch.float16, True),
        ("NVIDIA GeForce GTX 1660 SUPER", 75, torch.float16, False),
        ("NVIDIA T1000", 75, torch.float16, False),
        ("NVIDIA GeForce GTX 1080", 61, torch.float16, False),
    ],
)
def test_channels_last_takes_tensor_cores_and_half_precision(card, name, arch, dtype, pays):
    check_norm()
    card.name, card.variable("card_arch").value = name, arch
    assert pays_for(nn.Conv2d(2, 2, 3).to(dtype), FIRST) == pays


def test_a_torch_with_no_card_falls_back(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", mock.Mock(side_effect=AssertionError("not compiled with CUDA")))
    assert OPERATIONS["group_norm"].resolve("auto", torch.device("cuda"), torch.float16) == "torch"
