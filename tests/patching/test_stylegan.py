"""The real StyleGAN2 and MAT code of BasicSR and spandrel runs on our operations."""

import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import lib_patch
from lib_patch import ops
from lib_patch.adapters import stylegan
from lib_patch.cli.bench import libraries
from support import emulator
from support.reference import assert_near

SPANDREL = "spandrel.architectures.GFPGAN.__arch"
GENERATORS = {  # the generator's module, and the packages of its two operations
    "spandrel": (f"{SPANDREL}.stylegan2_arch", SPANDREL, SPANDREL),
    "basicsr": ("basicsr.archs.stylegan2_arch", "basicsr.ops.upfirdn2d", "basicsr.ops.fused_act"),
}
MAT = "spandrel_extra_arches.architectures.MAT.__arch.utils"
each_package = pytest.mark.parametrize("package", GENERATORS)


@pytest.fixture(autouse=True)
def not_yet_imported():
    yield
    stylegan.release(held)
    for name in [name for name in sys.modules if name.startswith(("basicsr", "spandrel"))]:
        del sys.modules[name]


def load(name):
    """The packages' __init__ files are skipped, as they import every architecture, torchvision and OpenCV."""
    top, *inner = name.split(".")[:-1]
    root = sys.modules[top].__path__[0] if top in sys.modules else Path(importlib.util.find_spec(top).origin).parent
    for parts in [inner[:depth] for depth in range(len(inner) + 1)] + [["utils"]] * (top == "basicsr"):
        if "ops" not in parts:
            libraries.skip_init(top, Path(root), *parts)
    return importlib.import_module(name)


@contextlib.contextmanager
def held():
    stylegan.hold(held)
    yield
    stylegan.release(held)


def generator(package):
    torch.manual_seed(0)
    model = load(GENERATORS[package][0]).StyleGAN2Generator(32, num_style_feat=8, num_mlp=2, narrow=1 / 32)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, 0.5)
    return model


def picture_and_gradients(model):
    """Second derivatives are included, because StyleGAN2's path-length penalty takes them."""
    style = torch.linspace(-2, 2, 16).reshape(2, 8).requires_grad_()
    picture, _ = model([style], randomize_noise=False)
    (first,) = torch.autograd.grad(picture.square().mean(), style, create_graph=True)
    return picture, first, torch.autograd.grad(first.square().sum(), style)[0]


def expected_of(package, monkeypatch):
    """The references are the package's own zero-stuffing upfirdn2d, and the activation's formula."""

    def activation(x, bias, slope=0.2, scale=2**0.5):
        return nn.functional.leaky_relu(x + bias.reshape(-1, *[1] * (x.dim() - 2)), slope) * scale

    model = generator(package)
    with monkeypatch.context() as patch:
        for name in (GENERATORS[package][0], f"{GENERATORS[package][2]}.fused_act"):
            patch.setattr(sys.modules[name], "fused_leaky_relu", activation)
        return picture_and_gradients(model)


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@each_package
@pytest.mark.parametrize("path", ["cpu", "gpu"])
def test_generator_imported_before_us(package, path, monkeypatch):
    expected, model = expected_of(package, monkeypatch), generator(package)
    filters = sys.modules[f"{GENERATORS[package][1]}.upfirdn2d"]
    stock = dict(vars(filters))
    if path == "gpu":  # what the package does for a tensor that is not the CPU's

        def through_the_extension(x, kernel, up=1, down=1, pad=(0, 0)):
            return filters.UpFirDn2d.apply(x, kernel, (up, up), (down, down), (*pad, *pad))

        monkeypatch.setattr(sys.modules[GENERATORS[package][0]], "upfirdn2d", through_the_extension)
    with held(), emulator.card() if path == "gpu" else contextlib.nullcontext() as card:
        assert_same(picture_and_gradients(model), expected)
        assert path == "cpu" or {name.partition("_")[0] for name, *_ in card.launches()} == {"up2", "blur", "down2"}
    assert vars(filters) == stock
    with pytest.raises((NameError, AttributeError), match=r"fused_act_ext|fused_bias_act"):
        picture_and_gradients(model)


@each_package
def test_generator_imported_after_us(package, monkeypatch):
    finders = list(sys.meta_path)
    with held():
        assert not any(name.startswith(package) for name in sys.modules)
        actual = picture_and_gradients(generator(package))
    assert sys.meta_path == finders
    assert "lib_patch" not in type(sys.modules[f"{GENERATORS[package][1]}.upfirdn2d"].__loader__).__module__
    assert_same(actual, expected_of(package, monkeypatch))


def test_apply_and_remove_hold_them_for_each_model():
    first, second = generator("spandrel"), generator("spandrel")
    extension = vars(sys.modules[f"{SPANDREL}.fused_act"])
    lib_patch.apply(nn.GroupNorm(1, 1))
    assert extension["fused_act_ext"] is None
    for model in (first, second, second):
        lib_patch.apply(model)
    lib_patch.remove(first)
    assert picture_and_gradients(second)[0].isfinite().all()
    lib_patch.remove(second)
    assert extension["fused_act_ext"] is None


def test_gfpgan_v1():
    with held(), torch.no_grad():
        model = load(f"{SPANDREL}.gfpganv1_arch").GFPGANv1(32, num_style_feat=8, num_mlp=1, narrow=1 / 16)
        face = torch.rand(1, 3, 32, 32).to(memory_format=torch.channels_last)
        assert_same(*(model(x, randomize_noise=False)[:1] for x in (face, face.contiguous())))


def test_a_compiled_extension_stays():
    module = load(f"{SPANDREL}.fused_act")
    module.fused_act_ext = compiled = object()
    with held():
        assert module.fused_act_ext is compiled


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(("up", "down", "size"), [(2, 1, 3), (1, 2, 3), (2, 1, 1), (1, 2, 1), (1, 1, 3)])
@pytest.mark.parametrize("taps", [[1, 3, 3, 1], [1, 2, 5, 4], list(range(1, 9))], ids=["MAT's", "lopsided", "1-D"])
def test_mats_resampling(card, up, down, size, taps, flip):
    mat, x, weight = load(MAT), torch.randn(2, 4, 12, 10), torch.randn(6, 4, size, size)
    kernel = mat.setup_filter(taps)

    def results():
        resampled = mat.conv2d_resample(x, weight, kernel, up, down, size // 2, flip_filter=flip)
        return resampled, mat.upsample2d(x, kernel, flip_filter=flip, gain=2), mat.upfirdn2d(x, None, 2, 1, [1] * 4)

    expected = results()
    with held():
        assert_same(results(), expected)
    assert len(card.launches()) >= 2


def test_a_package_that_raises_on_import(tmp_path, monkeypatch, caplog):
    (tmp_path / "basicsr/ops/fused_act").mkdir(parents=True)
    (tmp_path / "basicsr/__init__.py").write_text("raise ImportError('no torchvision')")
    monkeypatch.syspath_prepend(tmp_path)
    with held(), pytest.raises(ImportError, match="no torchvision"):
        importlib.import_module("basicsr.ops.fused_act.fused_act")
    assert caplog.messages == []


def test_fused_leaky_relu():
    y = ops.fused_leaky_relu(torch.tensor([[-1.0, 1.0]]), torch.zeros(2))
    assert y[0].tolist() == pytest.approx([-0.282843, 1.414214], abs=1e-6)
    x, bias = torch.randn(2, 3, 4).half(), torch.tensor([0.0, 8, -8])
    y = ops.fused_leaky_relu(x, bias, 0.5, 2)
    assert y.dtype == x.dtype
    assert_near(y, (x.double() + bias[:, None]) * torch.where(x + bias[:, None] > 0, 2, 1))
    with pytest.raises(ValueError, match=r"^bias"):
        ops.fused_leaky_relu(x, torch.zeros(4))
