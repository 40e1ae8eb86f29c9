"""ops.resample, and the upscalers' work on Pillow pictures."""

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

from lib_patch import ops
from lib_patch.cli.bench import group_norm as bench_norm
from lib_patch.ops.registry import OPERATIONS
from lib_patch.ops.resample import pictures
from support import emulator
from support.reference import DTYPES, LAYOUTS, assert_near, is_channels_last

each_filter = pytest.mark.parametrize("name", ["lanczos3", "mitchell", "kaiser"])
each_scale = pytest.mark.parametrize("scale", [4, 2, 1.5, 1.37, 0.5, 0.21])
PHOTO = Image.fromarray(data.astronaut()[20:221, 150:317])


def resize(image, scale, name="lanczos3", wraps=False):
    return pictures.resize(image, tuple(round(side * scale) for side in image.size), name, emulator.CPU, wraps=wraps)


def levels(image):
    return np.asarray(image).astype(np.int64)


@each_scale
def test_lanczos_is_pillows_in_floats(scale):
    x = torch.rand(1, 1, 53, 47)
    y = ops.resample(x, scale)
    assert y.shape[2:] == (int(53 * scale + 0.5), int(47 * scale + 0.5))
    expected = Image.fromarray(x[0, 0].numpy()).resize(y.shape[:1:-1], Image.Resampling.LANCZOS)
    assert_near(y[0, 0], torch.tensor(np.asarray(expected)))


@each_scale
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_lanczos_is_within_a_level_of_pillow_up_to_the_border(scale, mode):
    ours = resize(PHOTO.convert(mode), scale)
    assert ours.mode == mode
    assert abs(levels(ours) - levels(PHOTO.convert(mode).resize(ours.size, Image.Resampling.LANCZOS))).max() <= 1


@each_filter
@each_scale
def test_no_dark_border_and_no_shift(name, scale):
    flat = ops.resample(torch.full((1, 2, 9, 14), 7.0), scale, name)
    assert_near(flat, torch.full_like(flat, 7.0))
    x = torch.rand(1, 1, 31, 40)
    assert_near(ops.resample(x.flip(2, 3), scale, name).flip(2, 3), ops.resample(x, scale, name))
    ramp = ops.resample((torch.arange(200.0) + 0.5).expand(1, 1, 8, 200), scale, name)[0, 0, 0]
    centres = (torch.arange(len(ramp)) + 0.5) * 200 / len(ramp)
    assert (ramp - centres)[(centres - 100).abs() < 70].abs().max() < 0.03


@each_filter
def test_shrinking_is_antialiased(name):
    stripes = torch.cos(torch.arange(400) * 2 * torch.pi / 3).expand(1, 1, 8, 400)
    assert ops.resample(stripes, 0.25, name)[..., 5:-5].abs().max() < 0.01


@each_filter
@pytest.mark.parametrize("scale", [4, 1.5, 0.25, (1, 0.5), (2, 0.75)], ids=str)
def test_wrapping_is_the_middle_of_a_tiled_plane_and_commutes_with_rolling(name, scale):
    x = torch.rand(2, 3, 8, 12)  # which the filter goes round more than once at a quarter
    y = ops.resample(x, scale, name, "wrap")
    height, width = y.shape[2:]
    assert_near(y, ops.resample(x.tile(7, 7), scale, name)[..., 3 * height : 4 * height, 3 * width : 4 * width])
    assert_near(ops.resample(x.roll((4, 4), (2, 3)), scale, name, "wrap"), y.roll((height // 2, width // 3), (2, 3)))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
@pytest.mark.parametrize("scale", [3, 1.5, 0.1])
def test_a_wrapped_picture_is_the_middle_of_a_tiled_plane_also_in_strips(mode, scale, monkeypatch):
    pixels = np.asarray(PHOTO)[:20, :30]
    plane = levels(resize(Image.fromarray(np.tile(pixels, (5, 5, 1))).convert(mode, dither=0), scale))
    image = Image.fromarray(pixels).convert(mode, dither=0)
    whole = resize(image, scale, wraps=True)
    assert abs(levels(whole) - plane[2 * whole.height :, 2 * whole.width :][: whole.height, : whole.width]).max() <= 1
    monkeypatch.setitem(pictures.STRIP_ELEMENTS, "cpu", 1)
    assert resize(image, scale, wraps=True).tobytes() == whole.tobytes()


def test_mitchells_weights():
    impulse = torch.zeros(1, 1, 1, 9)
    impulse[..., 4] = 1
    y = ops.resample(impulse, (3, 1), "mitchell").flatten()
    assert y[[7, 10, 13, 16, 19]].tolist() == pytest.approx([0, 1 / 18, 8 / 9, 1 / 18, 0], abs=1e-6)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scale", [1, 1.5, (0.01, 2)])
@pytest.mark.parametrize("edges", ["cut", "wrap"])
def test_keeps_dtype_and_layout(dtype, layout, scale, edges):
    x = layout(torch.randn(2, 3, 9, 11).to(dtype))
    y = ops.resample(x, scale, edges=edges)
    assert (y.dtype, is_channels_last(y)) == (dtype, is_channels_last(x))
    assert y.data_ptr() != x.data_ptr()
    assert_near(y, ops.resample(x.double(), scale, edges=edges))


def test_gradients_after_use_in_inference_mode():
    x = torch.randn(1, 2, 5, 4, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        ops.resample(x, (1.5, 0.6))
    assert torch.autograd.gradcheck(lambda x: ops.resample(x, (1.5, 0.6)), x)
    assert torch.autograd.gradcheck(lambda x: ops.resample(x, (1.5, 0.6), edges="wrap"), x)
    assert torch.autograd.gradgradcheck(lambda x: ops.resample(x, (1.5, 0.6)), x)


@pytest.mark.parametrize("scale", [2, 1.37, 0.21])
def test_same_on_the_emulated_card_and_on_torchs_kernels(scale, monkeypatch):
    image = PHOTO.resize((61, 47))
    expected = levels(resize(image, scale))
    with emulator.card(strict=True) as card:
        assert abs(levels(resize(image, scale)) - expected).max() <= 1
        assert card.launches()
    monkeypatch.setattr(OPERATIONS["upfirdn2d"], "kernels", {})
    OPERATIONS["upfirdn2d"].forget()
    assert abs(levels(resize(image, scale)) - expected).max() <= 1


@each_filter
@each_scale
def test_strips_leave_no_seams(name, scale, monkeypatch):
    whole = resize(PHOTO, scale, name)
    monkeypatch.setitem(pictures.STRIP_ELEMENTS, "cpu", 1)
    assert resize(PHOTO, scale, name).tobytes() == whole.tobytes()


@pytest.mark.parametrize("scale", [3, 0.1])
def test_memory_does_not_grow_with_the_height(scale):
    def largest_tensor(height):
        with bench_norm._Results() as results:
            resize(Image.new("RGB", (1000, height)), scale)
        return max(tensor.untyped_storage().nbytes() for tensor in results.tensors)

    assert largest_tensor(4000) <= 1.1 * largest_tensor(1000) < 12e6


@each_filter
@pytest.mark.parametrize("scale", [2.5, 0.4])
def test_hidden_colours_leave_no_fringe(name, scale):
    image = Image.new("RGBA", (40, 40), (0, 255, 0, 0))
    image.paste((200, 10, 50, 255), (10, 10, 30, 30))
    result = levels(resize(image, scale, name))
    assert len(np.unique(result[..., 3])) > 2
    assert (result[result[..., 3] > 0, :3] == (200, 10, 50)).all()


def palette_with_a_hole():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 9, 80, 200])
    image.info["transparency"] = 1
    return image


@pytest.mark.parametrize(
    ("image", "mode", "pixel"),
    [
        (Image.new("RGB", (8, 8), (51, 102, 153)).convert("P"), "RGB", (51, 102, 153)),
        (palette_with_a_hole(), "RGBA", (9, 80, 200, 0)),
        (Image.new("1", (8, 8), 1), "L", 255),
        (Image.new("LA", (8, 8), (70, 3)), "LA", (70, 3)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "RGB", (0, 255, 255)),
        (Image.new("I;16", (8, 8), 40001), "I;16", 40001),
        (Image.frombytes("I;16B", (8, 8), b"\x9c\x41" * 64), "I;16", 40001),
        (Image.new("I", (8, 8), 40001), "I", 40001),
        (Image.new("F", (8, 8), 0.25), "F", pytest.approx(0.25)),
        (Image.new("RGB", (1, 1), (1, 2, 3)), "RGB", (1, 2, 3)),
    ],
    ids=lambda value: value.mode if isinstance(value, Image.Image) else "",
)
def test_picture_modes(image, mode, pixel):
    image.info["parameters"] = "a red fox"
    result = resize(image, 2)
    assert (result.mode, result.getpixel((1, 0)), result.info) == (mode, pixel, {"parameters": "a red fox"})


def test_a_huge_picture_is_refused_at_once():
    with pytest.raises(ValueError, match="50000 x 50000 pixels; the limit is 2,147,483,648"):
        resize(Image.new("L", (100, 100)), 500)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.ones(4, 4), ValueError),
        ("x", torch.ones(1, 1, 0, 4), ValueError),
        ("scale", 0, ValueError),
        ("scale", float("nan"), ValueError),
        ("scale", 1e308, ValueError),
        ("scale", (1e6, 1), ValueError),
        ("scale", "2", TypeError),
        ("filter", "bicubic", ValueError),
        ("edges", "mirror", ValueError),
    ],
)
def test_bad_input_is_named(name, value, error):
    with pytest.raises(error, match=rf"^{name}\b"):
        ops.resample(**{"x": torch.ones(1, 1, 4, 4), "scale": 2, name: value})


def test_what_is_transparent_keeps_its_colour():
    image = Image.new("P", (16, 16), 0)
    image.putpalette([255, 255, 255, 200, 10, 50])
    image.paste(1, (6, 6, 10, 10))
    image.info["transparency"] = 0
    result = pictures.resize(image, (32, 32), "lanczos3", torch.device("cpu"))
    assert (result.getpixel((1, 1)), result.getpixel((16, 16))[:3]) == ((255, 255, 255, 0), (200, 10, 50))
