"""Measure a UNet step in the ComfyUI in COMFYUI_DIR, with and without FastNorm Model. Run it with ComfyUI's Python.

`cpu` times KSampler on seeded weights. `card` counts a step, and times its Python, on a card that computes nothing.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

sys.path.insert(0, os.environ["COMFYUI_DIR"])
sys.path.extend(str(Path(__file__).resolve().parent.parent / folder) for folder in ("tests", ""))

import utils.install_util  # noqa: F401 - before ComfyUI puts a folder with another `utils` on the path
from comfy.cli_args import args as flags
from counting_gpu import SETTLING_STEPS, host_seconds, show

from lib_patch.runtime.undo import UndoLog
from support import counting_gpu, device
from support.counting_gpu import traffic

COMMON = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "legacy": False}
COMMON |= {"use_spatial_transformer": True, "use_checkpoint": False}
SD15 = {"num_res_blocks": [2] * 4, "channel_mult": [1, 2, 4, 4], "context_dim": 768, "transformer_depth_middle": 1}
SD15 |= {"transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_output": [1] * 9 + [0] * 3}
SDXL = {"num_res_blocks": [2] * 3, "channel_mult": [1, 2, 4], "context_dim": 2048, "transformer_depth_middle": 10}
SDXL |= {"transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3}
SDXL |= {"use_linear_in_transformer": True, "num_classes": "sequential", "adm_in_channels": 2816}
MODES = {  # the weights' dtype, the dtype that they are cast to, and how the model differs
    "fp16": (torch.float16, None, ""),
    "FP8": (torch.float8_e4m3fn, torch.float16, ""),
    "fp32": (torch.float32, None, ""),
    "offloaded": (torch.float16, None, "offloaded"),
    "offloaded, 2 streams": (torch.float16, None, "offloaded"),
    "attention patch": (torch.float16, None, "attn2_patch"),
    "block patch": (torch.float16, None, "input_block_patch"),
}


def build(name, dtype, cast, place):
    """Return a MODEL with empty weights."""
    from comfy import model_management, model_patcher, supported_models

    config = getattr(supported_models, name)(copy.deepcopy(COMMON | {"SD15": SD15, "SDXL": SDXL}[name]))
    config.set_inference_dtype(dtype, cast)
    model = config.get_model({}, device=torch.device(place))
    return model_patcher.ModelPatcher(model, model_management.get_torch_device(), torch.device("cpu"))


def on_the_cpu(arguments):
    flags.cpu = True
    import nodes

    from lib_patch.comfy import lines, model

    def step(patcher):
        """One step of a sampling, with all that comes before and after it."""
        prompts = ([[torch.randn(1, 77, 768), {}]] for _ in range(2))
        start = time.perf_counter()
        nodes.KSampler().sample(patcher, 0, 1, 7, "euler", "normal", *prompts, {"samples": torch.zeros(1, 4, 64, 64)})
        return time.perf_counter() - start

    dtypes = {"float32": (torch.float32, None), "--force-fp16": (torch.float16, torch.float32)}  # as ComfyUI loads
    models = {name: build("SD15", *pair, "cpu") for name, pair in dtypes.items()}
    for wide, narrow in zip(*(each.model.diffusion_model.parameters() for each in models.values()), strict=True):
        narrow.copy_(wide.normal_(0, (0.5 / wide[0].numel()) ** 0.5 if wide.dim() > 1 else 0.5))
    contenders = {"stock float32": models["float32"]}
    contenders |= {f"FastNorm {name}": model.with_wrapper(each, lines.Line(name)) for name, each in models.items()}
    rounds = [[*map(step, contenders.values())] for _ in range(arguments.rounds + 1)][1:]
    medians = [*map(statistics.median, zip(*rounds, strict=True))]
    for name, seconds in zip(contenders, medians, strict=True):
        print(f"{name:<22} {seconds:6.2f} s {medians[0] / seconds:6.2f}x, on {torch.get_num_threads()} threads")


def on_the_counting_gpu(arguments):
    card, flags.use_pytorch_cross_attention = counting_gpu.install(), True
    sys.modules["triton"], flags.disable_async_offload, flags.disable_pinned_memory = None, True, True
    device.answer(get_allocator_backend="native", is_bf16_supported=True)
    torch.set_num_threads(1)
    from comfy import model_management

    model_management.get_offload_stream = lambda _: None  # this card has none
    for name in arguments.models:
        for mode in arguments.modes:
            model_management.NUM_STREAMS = 2 * ("streams" in mode)
            log = UndoLog()
            calls = {"stock": step_on_a_card(name, mode, None), "FastNorm": step_on_a_card(name, mode, log)}
            with torch.inference_mode():  # as ComfyUI runs. It would hide the steps of composite calls from the count
                for call in [*calls.values()] * SETTLING_STEPS:
                    call()
                seconds = host_seconds(calls, "stock", arguments.rounds)
            show(
                f"{name}, {mode}",
                {key: traffic.count(call, card.launches) | seconds[key] for key, call in calls.items()},
            )
            log.undo()


def step_on_a_card(name, mode, log):
    """Return a function that calls the UNet as a sampler does. With a log, FastNorm patches the UNet first."""
    from lib_patch.comfy import model

    dtype, cast, change = MODES[mode]
    patcher, side = build(name, dtype, cast, "cpu" if change == "offloaded" else "cuda"), 64 if name == "SD15" else 128
    unet, empty = patcher.model.diffusion_model, lambda *shape: torch.empty(shape, dtype=cast or dtype, device="cuda")
    for layer in unet.modules() if change == "offloaded" else ():
        layer.comfy_cast_weights = patcher.model.model_lowvram = True
    x, steps = empty(2, 4, side, side), empty(2).float()
    inputs = {"context": empty(2, 77, patcher.model.model_config.unet_config["context_dim"]), "control": None}
    inputs |= {"y": empty(2, 2816)} if name == "SDXL" else {}
    patches = {"attn2_patch": lambda *tensors: tensors[:3], "input_block_patch": lambda h, _: h}
    options = {"patches": {change: [patches[change]]}} if change in patches else {}
    if log:
        start = time.thread_time()
        guider = SimpleNamespace(model_patcher=patcher, loaded_models=[])
        reason = model.patch_for_sampling(guider, x[:1], log, steps=20, transformer_options=options)
        print(f"\nPatching took {1e3 * (time.thread_time() - start):.0f} ms. {reason or ''}", end="")
    return lambda: unet(x, steps, transformer_options={"sigmas": steps, "cond_or_uncond": [1, 0], **options}, **inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("place", choices=["cpu", "card"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", choices=["SD15", "SDXL"], nargs="+", default=["SD15", "SDXL"], help="on the card")
    parser.add_argument("--modes", choices=MODES, nargs="+", default=[*MODES], help="on the card")
    arguments = parser.parse_args()
    with torch.inference_mode(arguments.place == "cpu"), torch.no_grad():
        (on_the_cpu if arguments.place == "cpu" else on_the_counting_gpu)(arguments)


if __name__ == "__main__":
    main()
