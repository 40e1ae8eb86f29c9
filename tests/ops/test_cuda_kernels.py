"""The .cu source: what NVRTC makes of it, and faults that the emulator must catch.

test_group_norm.py and test_upfirdn2d.py run their cases on the emulator.
"""

import ctypes
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lib_patch
from lib_patch import ops
from lib_patch.cli import compile_kernels
from lib_patch.cli.bench import group_norm as bench_norm
from lib_patch.ops import elementwise
from lib_patch.ops.group_norm import cuda_tiles
from lib_patch.ops.group_norm.cuda_tiles import PROGRAM, cut
from lib_patch.runtime.cuda.program import THREADS
from lib_patch.self_checks import on_card
from support import emulator, models
from support.reference import DTYPES, LAYOUTS, assert_near, channels_last, check_huge_tensor, reference

JOB_SIZES = {
    "group_norm": ctypes.sizeof(cuda_tiles.Job),
    "upfirdn2d": ctypes.sizeof(emulator.KERNELS["upfirdn2d"].Job),
    "rms_norm": emulator.KERNELS["rms_norm"]._JOB.size,
}
WHOLE, SPLIT = (2, 40, 9, 8), (2, 40, 40, 41)


def norm(x, groups=4, *arguments, **options):
    return ops.group_norm(x, groups, *arguments, **options, backend="cpu")  # the emulated card's tensors are the CPU's


@pytest.fixture(scope="module", params=emulator.KERNELS.values(), ids=list(emulator.KERNELS))
def operation(request):
    return request.param


@pytest.fixture(scope="module", params=["oldest", pytest.param("sm_86", marks=pytest.mark.full), "newest"])
def compiled(request, operation):
    """Between them, CI's two NVRTCs cover sm_61 to sm_120."""
    compiler = emulator.compiler()
    archs = [arch for arch in compiler.archs if 61 <= arch <= 120]
    arch = {"oldest": archs[0], "sm_86": 86, "newest": archs[-1]}[request.param]
    return compiler.compile(operation.KERNELS.program.source(), operation.KERNELS.program.file.name, arch)


def norms_on(card):
    return sum(kernel.startswith(("whole", "normalise")) for kernel, *_ in card.launches())


def entries(ptx):
    _, *parts = re.split(r"\.entry (\w+)", ptx)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_every_kernel_fits_in_registers(operation, compiled):
    used = compile_kernels.resources(compiled.log)
    assert set(used) == set(operation.KERNELS.program.kernels)
    for kernel, resources in used.items():
        assert (resources.spilled_bytes, resources.stack_bytes) == (0, 0), kernel
        assert 0 < resources.registers * THREADS <= 65536, kernel
        assert resources.shared_bytes * (3 if kernel.startswith("measure") else 1) <= 65536, "Turing's"
    assert "): warning" not in compiled.log


def test_tensors_move_128_bits_at_a_time(compiled):
    wide = r"\.global(?:\.nc)?\.(?:v4\.[ubf]32|v2\.[ub]64)"
    for kernel, ptx in entries(compiled.ptx).items():
        if kernel.endswith(("nhwc", "nchw", "vector")):
            packs = cuda_tiles.HELD if kernel.startswith("whole") else 4
            assert len(re.findall(f"ld{wide}", ptx)) >= packs, kernel
            assert len(re.findall(r"ld\.global", ptx)) - len(re.findall(f"ld{wide}", ptx)) <= 20, "only the parameters"
            assert len(re.findall(f"st{wide}", ptx)) == len(re.findall(r"st\.global", ptx)) > 0, kernel


def test_kernels_take_the_launchers_job_and_threads(operation, compiled):
    size = JOB_SIZES.get(operation.KERNELS.program.file.stem, ctypes.sizeof(elementwise.Job))
    for kernel, ptx in entries(compiled.ptx).items():
        assert f"{kernel}_param_0[{size}]" in ptx
        assert f".maxntid {THREADS}" in ptx


def test_no_atomics_and_no_needless_float64(compiled):
    for kernel, ptx in entries(compiled.ptx).items():
        assert not re.search(r"\b(atom|red)\.", ptx)
        assert (".f64" in ptx) == kernel.endswith("float64")


def test_self_check_tries_every_kernel(operation, card):
    on_card.compare(emulator.CPU, operation.KERNELS.program.file.stem)
    assert {kernel for kernel, *_ in card.launches()} >= set(operation.KERNELS.program.kernels)


@pytest.mark.parametrize("layout", [True, False])
@pytest.mark.parametrize("shape", bench_norm.SHAPES, ids=str)
def test_sd_shapes_take_one_read_or_many_blocks(shape, layout):
    planned = cut(torch.Size(shape), torch.float16, 32, layout)
    one_read = len(planned.launches) == 1
    assert one_read or shape[2] > 32
    assert planned.launches[0][1] >= (32 if one_read else 160)
    assert planned.moments_bytes + planned.affines_bytes < 0.05 * 2 * torch.Size(shape).numel()


@given(data=st.data())
@settings(max_examples=100)
def test_shapes_at_the_edges_of_tiles(data):
    def near(*sizes):
        return max(1, data.draw(st.sampled_from(sizes)) + data.draw(st.sampled_from([0, 0, -1, 1, 8])))

    groups = data.draw(st.sampled_from([1, 2, 5]))
    channels = groups * near(2, 8, 40, 64, 256, 264)
    pixels = min(near(5, 256, 512, 51 * 21, 64 * 21, 2048, 4096, 2**16), 600_000 // channels // 8 * 8)
    torch.manual_seed(channels + pixels)
    x = torch.randn(2, channels, pixels) + torch.linspace(0, 9, pixels)
    x = data.draw(st.sampled_from(LAYOUTS))(x.to(data.draw(st.sampled_from(DTYPES))))
    weight, add = torch.randn(channels), 3 * torch.randn(2, channels)
    with emulator.card(strict=True):
        y = norm(x, groups, weight, weight, add=add, act="silu")
        assert torch.equal(norm(x[1:], groups, weight, weight, add=add[1:], act="silu"), y[1:])
    assert_near(y, reference(x, groups, weight, weight, add=add, act="silu"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [WHOLE, SPLIT])
def test_large_add_beside_a_small_spread(card, layout, shape):
    x, add = layout(0.01 * torch.randn(shape)), torch.full(shape[:2], 5000.0)
    assert_near(norm(x, add=add), reference(x, 4, add=add))


BARRIERS = [match.start() for match in re.finditer(r"__syncthreads\(\);", PROGRAM.source())]


def run_both_paths(source):
    with emulator.card(source, strict=True):
        for shape in (WHOLE, SPLIT):
            x = channels_last(torch.randn(shape).half())
            assert_near(norm(x), reference(x, 4))


@pytest.mark.full
@pytest.mark.parametrize("place", BARRIERS, ids=range(len(BARRIERS)))
def test_a_missing_barrier_is_caught(place):
    source = PROGRAM.source()
    with pytest.raises(AssertionError, match=r"order changes the result|not close"):
        run_both_paths(source[:place] + source[place:].replace("__syncthreads();", "", 1))


@pytest.mark.full
@pytest.mark.parametrize(
    ("right", "wrong", "error"),
    [
        ("step + n < steps ? x[", "step + n <= steps ? x[", "ILLEGAL_ADDRESS"),
        ("y[n * stride] =", "y[n * stride - 1] =", "ILLEGAL_ADDRESS"),
        ("table[TURN][THREADS + 1]", "table[TURN][THREADS / 2]", "ILLEGAL_INSTRUCTION"),
        ("me.read(packs, 0);", "me.read(packs, 0); if (me.steps == 0) return;", "LAUNCH_FAILED"),
    ],
    ids=["read past the end", "write before the start", "shared memory overrun", "barrier that some skip"],
)
def test_a_planted_fault_is_caught(right, wrong, error):
    assert PROGRAM.source().count(right) == 1
    with pytest.raises(RuntimeError, match=f"CUDA_ERROR_{error}"):
        run_both_paths(PROGRAM.source().replace(right, wrong))


@models.each_model
@pytest.mark.usefixtures("no_grad")
@pytest.mark.small_layers
def test_whole_models(card, build):
    model, inputs = build()
    expected = model(*inputs)
    report = lib_patch.apply(model)
    models.assert_same(model(*inputs), expected)
    assert norms_on(card) == report.norms


@pytest.mark.usefixtures("no_grad")
@pytest.mark.small_layers
def test_a_unet_under_autocast(card):
    """Float32 norm weights beside half activations, as with the WebUI's default flags."""
    model, inputs = models.unet()
    expected = model(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        stock = model(*inputs)
        report = lib_patch.apply(model)
        ours = model(*inputs)
    assert (ours.dtype, norms_on(card)) == (stock.dtype, report.norms)
    assert any("bfloat16" in kernel for kernel, *_ in card.launches())
    assert (ours - expected).norm() < 1.5 * (stock - expected).norm()


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_than_2_to_the_31_elements(card, layout):
    check_huge_tensor(ops.group_norm, layout)
    assert len(card.launches()) == 3
