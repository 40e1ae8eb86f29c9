"""Check, count and time ComfyUI's own VAEs from a record, on seeded weights. Run it with the Python of COMFYUI_DIR.

`check` compares small ones with stock on every rung. `card` counts full ones, and times their Python, on a card that
computes nothing. `cpu` races Wan 2.2's decode and RealPLKSR against ComfyUI's own code.
"""

import argparse
import contextlib
import functools
import math
import os
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, os.environ["COMFYUI_DIR"])
sys.path.extend(str(Path(__file__).resolve().parent.parent / folder) for folder in ("tests", ""))

import utils.install_util  # noqa: F401 - before ComfyUI puts a folder with another `utils` on the path
from comfy.cli_args import args as flags

from lib_patch import runner
from lib_patch.ops import channels_last
from support import counting_gpu, device, rungs
from support.counting_gpu import traffic
from support.counting_gpu import vae as counting


def wan(small):
    from comfy.ldm.wan import vae2_2

    sizes = {"dim": 8, "dec_dim": 8, "num_res_blocks": 1, "z_dim": 4} if small else {"z_dim": 48}
    return vae2_2.WanVAE(temperal_downsample=[False, True, True], **sizes), sizes["z_dim"], 4, 16


def hunyuan_video(small):
    from comfy.ldm.models.autoencoder import AutoencoderKL

    sizes = {
        "double_z": True,
        "z_channels": 16,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "attn_resolutions": [],
    }
    sizes |= {"ch": 32 if small else 128, "ch_mult": [1, 1, 2, 2] if small else [1, 2, 4, 4], "conv3d": True}
    return AutoencoderKL(ddconfig=sizes | {"num_res_blocks": 2 - small, "time_compress": 4}, embed_dim=16), 16, 4, 8


def _engine(module, sizes):
    from comfy.ldm.models.autoencoder import AutoencodingEngine

    parts = {f"{p.lower()}_config": {"target": f"{module}.{p}", "params": sizes} for p in ("Encoder", "Decoder")}
    return AutoencodingEngine(regularizer_config={"target": "comfy.ldm.models.autoencoder.EmptyRegularizer"}, **parts)


def hunyuan_video_15(small):
    sizes = {"block_out_channels": [8, 16, 16, 32, 32] if small else [128, 256, 512, 1024, 1024], "in_channels": 3}
    sizes |= {"out_channels": 3, "num_res_blocks": 2 - small, "ffactor_spatial": 16, "ffactor_temporal": 4}
    channels = 4 if small else 32
    return _engine("comfy.ldm.hunyuan_video.vae_refiner", sizes | {"z_channels": channels}), channels, 4, 16


def hunyuan_image(small):
    sizes = {"block_out_channels": [32, 64, 64] if small else [128, 256, 512, 512, 1024, 1024], "in_channels": 3}
    channels, pixels = (8, 4) if small else (64, 32)
    sizes |= {"out_channels": 3, "num_res_blocks": 2 - small, "ffactor_spatial": pixels, "z_channels": channels}
    return _engine("comfy.ldm.hunyuan_video.vae", sizes), channels, None, pixels


def ltx(version, small):
    """Version 2 has the blocks of LTX-2, and the timestep that LTX-Video 0.9.5 adds."""
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

    config = VideoVAE.get_default_config(None, version)
    if small:
        config |= {"encoder_base_channels": 16, "decoder_base_channels": 16}
        for key in {"blocks", "encoder_blocks", "decoder_blocks"} & set(config):
            config[key] = [[name, {**n, "num_layers": 1} if isinstance(n, dict) else 1] for name, n in config[key]]
    return VideoVAE(config=config), 128, 8, 32


def taesd(_):
    from comfy.taesd.taesd import TAESD

    return TAESD(latent_channels=4), 4, None, 8


def taehv(_):
    from comfy.taesd.taehv import TAEHV

    return TAEHV(latent_channels=48), 48, 4, 16


VAES = {  # each gives the model, its latents' channels, and the frames and the pixels for each latent
    "Wan 2.2": wan,
    "HunyuanVideo": hunyuan_video,
    "HunyuanVideo 1.5": hunyuan_video_15,
    "Hunyuan Image 2.1": hunyuan_image,
    "LTX-Video": functools.partial(ltx, 0),
    "LTX-2": functools.partial(ltx, 2),
    "TAESD": taesd,
    "TAEHV": taehv,
}


def latents(channels, frames, pixels, length, height, width):
    return 1, channels, *([(length - 1) // frames + 1] if frames else []), height // pixels, width // pixels


def decoding(model, z, dtype=None):
    """Return the call that ComfyUI makes, and the tensor that it gives the model to fill, if any."""
    if not hasattr(model, "decode_output_shape"):
        return functools.partial(model.decode, z), None
    output = torch.empty(model.decode_output_shape(z.shape), dtype=dtype or z.dtype, device=z.device)
    return functools.partial(model.decode, z, output_buffer=output), output


def on_the_runner(model, call, output=None):
    (z,) = call.args
    options = runner.Options(channels_last=channels_last.pays_on(z.device, z.dtype), output=output)
    y = runner.run_vae(model, call, lambda: contextlib.nullcontext(options))
    assert not runner.last_run(model).why_not, runner.last_run(model)
    return y


def check(arguments):
    from comfy.ldm.lightricks.vae import causal_video_autoencoder

    causal_video_autoencoder.get_max_chunk_size = lambda _: 200_000  # so that these small videos go in chunks too
    for name in arguments.only:
        model, channels, frames, pixels = VAES[name](True)
        rungs.seeded(model)
        for buffer in model.buffers():
            buffer.data = torch.rand(buffer.shape) + 0.5 if buffer.dim() == 1 else buffer.data
        for length in (2 * frames + 1, 1) if frames else (1,):
            z = torch.randn(latents(channels, frames, pixels, length, 3 * pixels, 5 * pixels))
            x = torch.randn(1, 3, *[length] * bool(frames), 3 * pixels, 5 * pixels)
            call, output = decoding(model, z)
            (decode, outcome), (encode, _) = rungs.compare(call, output=output), rungs.compare(lambda: model.encode(x))  # noqa: B023
            print(f"{name}, {length} frames: {decode:.5f} and {encode:.5f} levels, {outcome.breaks} breaks", flush=True)
            assert max(decode, encode) < 0.01


def card(arguments):
    counters = counting_gpu.install()
    device.answer(get_allocator_backend="native", is_bf16_supported=True)
    device.answer(mem_get_info=(24 * 2**30,) * 2)
    sys.modules["triton"], flags.use_pytorch_cross_attention = None, True
    flags.disable_async_offload = flags.disable_pinned_memory = True
    print("Counts in fp16, not speed: no GPU runs anything. Memory is beyond the input and the result.")
    for name in arguments.only:
        with torch.device("meta"):
            model, *form = VAES[name](False)
        model = model.eval().half().to_empty(device="cuda")
        size, most = ((704, 1280), 2e9) if form[1] else ((2048, 2048), 1e9)
        for length in arguments.frames if form[1] else [1]:
            z = torch.empty(latents(*form, length, *size), dtype=torch.float16, device="cuda")
            call, output = decoding(model, z)
            ours, result = functools.partial(on_the_runner, model, call, output), 6 * length * math.prod(size)
            small_card = most + result * (output is None)
            for mode, each, free in (
                ("stock", call, math.inf),
                ("ours", ours, math.inf),
                ("small card", ours, small_card),
            ):
                if mode in arguments.modes:
                    found = _counted(counters, each, free, arguments.rounds if free == math.inf else 0)
                    found["MB"] += result * (output is not None) / 1e6
                    run = runner.Run() if mode == "stock" else runner.last_run(model)
                    found |= {"MB in RAM": round(run.parked / 1e6), "strips": run.strips}
                    print(
                        f"{name}, {length} frames, {mode}:",
                        *(f"{round(n, 3)} {key};" for key, n in found.items()),
                        flush=True,
                    )


def _counted(counters, call, free, rounds):
    """Host times are medians of the thread's own time."""
    began, seconds, before_work = time.thread_time(), [], []
    counts = counting.measure(counters, lambda _: call(), (1,), free)
    found = {
        "MB": round(counts["card"] / 1e6),
        "launches": counts["launches"],
        "s": round(time.thread_time() - began, 2),
    }
    for _ in range(rounds):
        with counting.first_step() as times:
            began = time.thread_time()
            call()
        seconds.append(time.thread_time() - began)
        before_work.append(times[0] - began if times else 0)
    if rounds:
        found |= {"s": round(statistics.median(seconds), 3), "s before work": round(statistics.median(before_work), 3)}
        with traffic.Traffic(counters.launches) as watcher:
            call()
        found["GB moved"] = round(watcher.bytes / 1e9)
    return found


def cpu(arguments):
    import spandrel
    from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel
    from spandrel.architectures.PLKSR import RealPLKSR

    from lib_patch.comfy import lines, upscaler

    model, *form = wan(False)
    call, _ = decoding(rungs.seeded(model), torch.randn(latents(*form, 5, arguments.side, arguments.side)))
    loaded = spandrel.ModelLoader().load_from_state_dict(rungs.seeded(RealPLKSR()).state_dict()).eval()
    picture = torch.rand(1, arguments.side, arguments.side, 3)
    races = {
        "Wan 2.2": (call, functools.partial(on_the_runner, model, call)),
        "RealPLKSR": (
            lambda: ImageUpscaleWithModel.execute(loaded, picture)[0],
            lambda: upscaler.upscale(loaded, picture, wraps=False, show=lines.Line("FastNorm Upscale")),
        ),
    }
    for name in filter(races.__contains__, arguments.only):
        seconds = {"stock": [], "ours": []}
        for _ in range(arguments.rounds):
            for each, contender in zip(seconds.values(), races[name], strict=True):
                began = time.perf_counter()
                contender()
                each.append(time.perf_counter() - began)
        stock, ours = map(statistics.median, seconds.values())
        print(f"{name} at {arguments.side} px: {stock:.2f} s in stock, {ours:.2f} s with FastNorm, {stock / ours:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["check", "card", "cpu"])
    parser.add_argument("--only", nargs="+", choices=[*VAES, "RealPLKSR"])
    parser.add_argument("--frames", nargs="+", type=int, default=[121])
    parser.add_argument("--modes", nargs="+", default=["stock", "ours", "small card"])
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    given.only = given.only or [*VAES, *["RealPLKSR"] * (given.task == "cpu")]
    flags.cpu = given.task != "card"
    with torch.no_grad():  # inference mode would hide the steps of composite calls from the count
        globals()[given.task](given)
