"""Write a release's pickles: make.py COMMIT. Run it with that checkout and its tests on PYTHONPATH."""

import functools
import importlib
import io
import lzma
import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import lib_patch

models = importlib.import_module("models" if sys.argv[1] == "878cd2d" else "support.models")


def regular(tensor):
    """Fill the tensor with values that compress well."""
    return tensor.copy_((torch.arange(tensor.numel()) % 13 - 6).view(tensor.shape) / (12 * tensor[0].numel() ** 0.5))


def case(model, inputs, **options):
    for parameter in model.parameters():
        regular(parameter)
    inputs = [regular(x).mul_(9) for x in inputs]
    report = options.pop("report", True) and lib_patch.apply(model, **options)
    saved = io.BytesIO()
    if not report:  # it failed on a patched model
        torch.save(model, saved)
    return pickle.dumps(model), saved.getvalue(), inputs, model(*inputs), report


def small():
    layers = [nn.Conv2d(4, 4, 3), nn.ReLU(), nn.LocalResponseNorm(2), nn.GroupNorm(2, 4), lib_patch.CLGroupNorm(2, 4)]
    return nn.Sequential(*layers, nn.Linear(4, 4)), [torch.empty(1, 4, 6, 6)]


with torch.no_grad():
    cases = {
        "unet": case(*models.unet(model_channels=32, channel_mult=(1,))),
        "decoder": case(*models.vae("Decoder"), backend="naive", pack=False),
        "small": case(*small()),
        "norm": case(lib_patch.CLGroupNorm(2, 4), [torch.empty(1, 4, 3)], report=False),
        "function": functools.partial(lib_patch.ops.group_norm, num_groups=2),
    }
    if sys.argv[1] not in ("878cd2d", "46f32cb"):  # which had no rules for diffusers
        vae = importlib.import_module("diffusers.models.autoencoders.vae")
        cases["diffusers"] = case(vae.Decoder(block_out_channels=(32,), layers_per_block=0), [torch.empty(1, 3, 8, 8)])
Path(__file__).with_name(f"{sys.argv[1]}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(cases)))
