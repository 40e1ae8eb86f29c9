"""Beside the real neighbours, all installed at once in A1111, on a seeded SD 1.5 of full size.

They are taken from the WebUI's own `extensions` folder. On a CPU, stock fp16 is too slow at this size, hence --no-half.
"""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

from . import full_size
from .webui import INSTALL, PICTURE, differs, only_on, running

pytestmark = only_on("a1111")
FOLDERS = {
    "ControlNet": "sd-webui-controlnet",
    "Tiled VAE": "multidiffusion-upscaler-for-automatic1111",
    "AnimateDiff": "sd-webui-animatediff",
    "FreeU": "sd-webui-freeu",
}
PRESENT = {name: folder for name, folder in FOLDERS.items() if INSTALL and (INSTALL / "extensions" / folder).is_dir()}
QUICK = {"steps": 2}


def using(name, *args):
    if name not in PRESENT:
        pytest.skip(f"the WebUI has no extensions/{FOLDERS[name]}")
    return {"alwayson_scripts": {name: {"args": list(args)}}, **QUICK}


def control_net(**unit):
    return using("ControlNet", {"enabled": True, "module": "none", "image": PICTURE, **unit})


def animation(host, data):
    request = using(
        "AnimateDiff", {"enable": True, "model": "v1.safetensors", "batch_size": 2, "format": ["PNG", "Frame"]}
    )
    file = data / "motion/v1.safetensors"
    if not file.exists():
        full_size.write_motion_module(INSTALL / "extensions" / FOLDERS["AnimateDiff"], file)
    host.set(animatediff_model_path=str(file.parent))
    return request


def start(data, *flags):
    return running(data, *flags, checkpoint="sd15", neighbours=PRESENT.values())


@pytest.fixture(scope="class")
def host(full_data):
    with start(full_data, "--no-half", "--disable-safe-unpickle") as webui:
        yield webui
        assert [line for line in webui.lines_of_ours() if "scripts.animatediff_mm" not in line] == []  # it wraps norms
        assert "Traceback" not in webui.log()


@pytest.fixture(scope="class")
def plain(host):
    return host.generate(**QUICK)


class TestInFloat32:
    def test_controlnet(self, host, plain, on_and_off):
        request = control_net(model="control_sd15_seeded")
        for _ in range(2):  # the second time, its model comes from its cache
            host.call("GET", "/probe/counts")
            assert differs(on_and_off(host, **request), plain)
            assert host.call("GET", "/probe/counts")["norms"] == 2 * (61 + 27) + 30

    def test_controlnet_reference(self, host, plain, on_and_off):
        """It replaces the forwards of the UNet's own blocks."""
        request = control_net(module="reference_adain+attn", model="None", processor_res=64)
        assert differs(on_and_off(host, **request), plain)

    def test_ip_adapter(self, host, plain, on_and_off):
        """It replaces the forwards of the cross attentions. The API takes a picture's embedding in place of CLIP."""
        torch.save({"image_embeds": torch.linspace(-2, 2, 1024)[None]}, file := io.BytesIO())
        embedding = base64.b64encode(file.getvalue()).decode()
        request = control_net(module="ip-adapter_clip_h", model="ip-adapter_sd15", ipadapter_input=[embedding])
        assert differs(on_and_off(host, **request), plain)
        assert np.abs(host.generate(**QUICK) - plain).max() <= 1
        assert host.inspect()["attentions"] == ["scaled_dot_product_attention_forward"]
        with host.options(fastnorm_enabled=False):
            host.generate(**QUICK)
            assert host.inspect()["attentions"][0].startswith("split_cross_attention_forward")
            assert len(host.inspect()["attentions"]) == 1

    def test_tiled_vae(self, host, on_and_off):
        request = using("Tiled VAE", True, 64, 8, False, False, False, False)
        on_and_off(host, init_images=[PICTURE], width=272, denoising_strength=0.5, **request)
        assert host.log().count("[Tiled VAE]: split to") == 4

    @pytest.mark.parametrize("version", ["1", "2"])
    def test_freeu(self, host, on_and_off, version):
        stage = {"backbone_factor": 2, "skip_factor": 0.2}
        request = using("FreeU", {"enable": True, "version": version, "stage_infos": [stage] * 3})
        wide = {"width": 128}  # version 2 divides by zero on a map of one pixel
        assert differs(on_and_off(host, **request, **wide), host.generate(**QUICK, **wide))

    def test_hypertile(self, host, on_and_off):
        large = {"width": 256, "height": 256, "steps": 1}  # it makes no tile under 128 pixels
        tiles = {"hypertile_max_tile_unet": 128, "hypertile_swap_size_unet": 1, "hypertile_swap_size_vae": 1}
        whole = host.generate(**large)
        with host.options(hypertile_enable_unet=True, hypertile_enable_vae=True, **tiles):
            assert not np.array_equal(on_and_off(host, **large), whole)

    def test_animatediff(self, host, plain, full_data):
        request = animation(host, full_data)
        on = host.generate(**request)
        with host.options(fastnorm_enabled=False):
            host.call("GET", "/probe/counts")
            off = host.generate(**request)
            assert host.call("GET", "/probe/counts")["norms"] == 0, "its layers were out of the UNet at the toggle"
        np.save(full_data / "animation.npy", off)
        assert "Hacking SD1.5 GroupNorm32" in host.log()
        assert np.abs(on - off).mean() < 1
        assert differs(on, plain)
        assert np.abs(host.generate(**QUICK) - plain).mean() < 1


def test_force_fp16_keeps_animatediffs_picture(full_data):
    if not (full_data / "animation.npy").exists():
        pytest.skip("compares with the picture of test_animatediff")
    with start(full_data, "--force-fp16") as host:
        assert np.abs(host.generate(**animation(host, full_data)) - np.load(full_data / "animation.npy")).mean() < 1


@pytest.mark.parametrize("flag", ["--no-half", "--force-fp16"])
def test_textual_inversion_training(data, tmp_path, flag):
    (tmp_path / "pictures").mkdir()
    Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 20).save(tmp_path / "pictures/one.png")
    job = {
        **{"id_task": None, "learn_rate": "0.005", "steps": 4, "batch_size": 1, "gradient_step": 1},
        **{"data_root": str(tmp_path / "pictures"), "log_directory": str(tmp_path), "template_filename": "subject.txt"},
        **{"training_width": 64, "training_height": 64, "latent_sampling_method": "once", "tag_drop_out": 0},
        **{"clip_grad_mode": "disabled", "clip_grad_value": "0.1", "create_image_every": 0, "save_embedding_every": 9},
        **dict.fromkeys(["varsize", "shuffle_tags", "use_weight", "save_image_with_stored_embedding"], False),
        **{f"preview_{name}": None for name in ("from_txt2img", "prompt", "negative_prompt", "steps", "sampler_name")},
        **{f"preview_{name}": None for name in ("cfg_scale", "seed", "width", "height")},
    }

    def train(host, name):
        embedding = {"name": name, "num_vectors_per_token": 2, "overwrite_old": True, "init_text": "red fox"}
        host.call("POST", "/sdapi/v1/create/embedding", json=embedding)
        before = torch.load(tmp_path / f"embeddings/{name}.pt", weights_only=False)["string_to_param"]["*"]
        host.call("POST", "/probe/seed")
        reply = host.call("POST", "/sdapi/v1/train/embedding", json=job | {"embedding_name": name})
        assert reply["info"].endswith("error: None")
        after = torch.load(tmp_path / f"embeddings/{name}.pt", weights_only=False)
        assert after["step"] == 4, host.log()[-3000:]
        return (after["string_to_param"]["*"] - before).detach()

    (tmp_path / "embeddings").mkdir()
    # On a newer torch than its own, the host refuses the very files that it has saved.
    with running(data, flag, "--embeddings-dir", tmp_path / "embeddings", "--disable-safe-unpickle") as host:
        before = host.generate()
        host.call("GET", "/probe/counts")
        on = train(host, "learned-on")
        assert host.call("GET", "/probe/counts")["norms"] > 0
        assert np.array_equal(host.generate(), before)
        with host.options(fastnorm_enabled=False):
            off = train(host, "learned-off")
    assert off.abs().mean() > 0.001
    assert (on - off).norm() < 0.1 * off.norm()
