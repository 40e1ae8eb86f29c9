"""Forge's own UNets on the counting GPU. Its `backend` needs Forge's Python, or one with the same packages."""

import contextlib
import copy
import importlib
import io
import sys
from pathlib import Path

import torch

import lib_patch

from .host import hook_a_block

STORAGES = {"fp16": torch.float16, "FP8": torch.float8_e4m3fn}
MODES = ("stock", "FastNorm", "  ControlNet", "  with a hook", "no replay")
_COMMON = {"in_channels": 4, "out_channels": 4, "model_channels": 320, "num_res_blocks": 2}
_SD15 = {"channel_mult": (1, 2, 4, 4), "num_heads": 8, "context_dim": 768, "transformer_depth_middle": 1}
_SD15 |= {"transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_output": [1] * 9 + [0] * 3}
_SDXL = {"channel_mult": (1, 2, 4), "num_head_channels": 64, "context_dim": 2048, "transformer_depth_middle": 10}
_SDXL |= {"transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_output": [0] * 3 + [2] * 3 + [10] * 3}
_SDXL |= {"use_linear_in_transformer": True, "num_classes": "sequential", "adm_in_channels": 2816}
MODELS = {
    "sd15": (_SD15, [(2, 4, 64, 64), 2, (2, 77, 768)]),
    "sdxl": (_SDXL, [(2, 4, 128, 128), 2, (2, 77, 2048), (2, 2816)]),
}


def build(webui, name, storage, mode):
    """Return a function that makes one step. As in Forge's loader, FP8 weights are cast by each layer's forward."""
    sys.path += [str(webui), str(Path(webui, "packages_3rdparty"))]
    with contextlib.redirect_stdout(io.StringIO()):
        operations, unet = (importlib.import_module(f"backend.{name}") for name in ("operations", "nn.unet"))
    sizes, shapes = MODELS[name]

    def new():
        return unet.IntegratedUNet2DConditionModel(**_COMMON, **copy.deepcopy(sizes), use_spatial_transformer=True)

    with torch.device("meta"):
        weights = new().state_dict()
    with operations.using_forge_operations(
        device="cuda", dtype=STORAGES[storage], manual_cast_enabled=storage == "FP8"
    ):
        model = new().eval()
    model.load_state_dict({key: torch.empty_like(value, device="cuda") for key, value in weights.items()})
    inputs = [torch.empty(shape, dtype=torch.float16, device="cuda") for shape in shapes]
    residuals = _skips(model, inputs) if mode == "  ControlNet" else None
    if mode != "stock":
        report = lib_patch.apply(model, replay=False if mode == "no replay" else None)
        assert all(row["taken"] == row["total"] for row in report.rules), report.rules
    if mode == "  with a hook":
        hook_a_block(model)

    def step():
        control = residuals and {"output": [*residuals], "middle": residuals[-1:]}
        return model(*inputs, control=control, transformer_options={"sigmas": inputs[1], "cond_or_uncond": [0, 1]})

    return step


def _skips(model, inputs):
    """Forge hands a ControlNet's results to the UNet as arguments. These have their shapes."""
    found = []
    with contextlib.ExitStack() as hooks:
        for block in model.input_blocks:
            hooks.enter_context(block.register_forward_hook(lambda _, __, y: found.append(y)))
        model(*inputs, transformer_options={})
    return found
