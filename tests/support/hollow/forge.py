"""Forge's own SD 1.5 UNet on the hollow card. Its `backend` needs Forge's Python, or one with the same packages."""

import contextlib
import importlib
import io
import sys
from pathlib import Path

import torch

import lib_patch

STORAGES = {"fp16": torch.float16, "FP8": torch.float8_e4m3fn}
_SD15 = {"in_channels": 4, "out_channels": 4, "model_channels": 320, "num_res_blocks": 2, "channel_mult": (1, 2, 4, 4)}
_SD15 |= {"num_heads": 8, "use_spatial_transformer": True, "context_dim": 768, "transformer_depth_middle": 1}


def build(webui, storage, mode):
    """Return a function that makes one step. As in Forge's loader, FP8 weights are cast by each layer's forward."""
    sys.path += [str(webui), str(Path(webui, "packages_3rdparty"))]
    with contextlib.redirect_stdout(io.StringIO()):
        operations, unet = (importlib.import_module(f"backend.{name}") for name in ("operations", "nn.unet"))
    depths = {"transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_output": [1] * 9 + [0] * 3}
    with torch.device("meta"):
        weights = unet.IntegratedUNet2DConditionModel(**_SD15, **{key: [*n] for key, n in depths.items()}).state_dict()
    with operations.using_forge_operations(
        device="cuda", dtype=STORAGES[storage], manual_cast_enabled=storage == "FP8"
    ):
        model = unet.IntegratedUNet2DConditionModel(**_SD15, **depths).eval()
    model.load_state_dict({key: torch.empty_like(value, device="cuda") for key, value in weights.items()})
    if mode == "FastNorm":
        report = lib_patch.apply(model)
        assert all(row["taken"] == row["total"] for row in report.rules), report.rules
    x, steps, context = (
        torch.empty(shape, dtype=torch.float16, device="cuda") for shape in ((2, 4, 64, 64), 2, (2, 77, 768))
    )
    return lambda: model(x, steps, context, transformer_options={})
