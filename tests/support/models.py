"""Small seeded models from the real ldm, and from sgm when SD_WEBUI_DIR has it."""

import functools
import importlib.util
from unittest import mock

import pytest
import torch
from torch import nn

from lib_patch import remove
from lib_patch.cli.bench import libraries
from lib_patch.patching import known
from lib_patch.patching.known.table import Known

FAMILIES = {type(family).__name__.lower(): family for family in known.table.FAMILIES}


def library(name, file):
    try:
        return libraries.load(name, file)
    except ImportError as error:
        if name == "sgm" and "SD_WEBUI_DIR" in str(error):
            pytest.skip("sgm comes from the WebUI in SD_WEBUI_DIR")
        raise


def imported(file, name):
    spec = importlib.util.spec_from_file_location(name, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def seeded(model):
    """Fresh models have zeroed output layers and identity norms, which would hide mistakes."""
    for layer in model.modules():
        if isinstance(layer, nn.GroupNorm):
            nn.init.normal_(layer.weight, 1, 0.2)
            nn.init.normal_(layer.bias, 0, 0.2)
        elif isinstance(layer, nn.Conv2d | nn.Linear):
            layer.reset_parameters()
    return model.eval()


def unet(name="ldm", **options):
    sizes = {"in_channels": 4, "out_channels": 4, "model_channels": 64, "num_res_blocks": 1, "channel_mult": (1, 2)}
    sizes |= {"attention_resolutions": (1, 2), "use_spatial_transformer": True, "context_dim": 16, "num_heads": 2}
    sizes |= {"image_size": 8} if name == "ldm" else {}
    with mock.patch.object(nn.init, "kaiming_uniform_"):  # `seeded` draws them all anyway
        model = library(name, "diffusionmodules.openaimodel").UNetModel(**sizes | options)
    return seeded(model), (torch.randn(2, 4, 8, 12), torch.tensor([10.0, 500.0]), torch.randn(2, 5, 16))


def vae(part, name="ldm", **options):
    sizes = {"ch": 32, "ch_mult": (1, 2), "num_res_blocks": 1, "attn_resolutions": (), "resolution": 16}
    model = getattr(library(name, "diffusionmodules.model"), part)(
        **sizes | options, in_channels=3, out_ch=3, z_channels=4
    )
    return seeded(model), (torch.randn(1, 3 if part == "Encoder" else 4, 8, 12),)


def res_block(**options):
    block = library("ldm", "diffusionmodules.openaimodel").ResBlock(64, 8, 0.0, out_channels=96, **options)
    return seeded(block), (torch.randn(2, 64, 6, 4), torch.randn(2, 8))


def resnet_block():
    from diffusers.models.resnet import ResnetBlock2D  # which the WebUIs' own Pythons may lack

    block = ResnetBlock2D(in_channels=64, out_channels=96, temb_channels=8)
    return seeded(block), (torch.randn(2, 64, 6, 4), torch.randn(2, 8))


MODELS = {
    "sd1": unet,
    "sd2": lambda: unet(use_linear_in_transformer=True),
    "sdxl": lambda: unet("sgm", use_linear_in_transformer=True, transformer_depth=[1, 2]),
    "ldm encoder": lambda: vae("Encoder"),
    "ldm decoder": lambda: vae("Decoder"),
    "sgm encoder": lambda: vae("Encoder", "sgm"),
    "sgm decoder": lambda: vae("Decoder", "sgm"),
}
each_model = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=3e-5)


def snapshot(model):
    """Everything about a model that a patch could leave behind."""
    return [
        (type(layer), {name: len(value) if isinstance(value, dict) else None for name, value in vars(layer).items()})
        for layer in model.modules()
    ], [(id(parameter), parameter.stride()) for parameter in model.parameters()]


def assert_as_stock(model, inputs):
    """The model is left stock."""
    results = [model(*inputs), model(*inputs)]
    remove(model)
    assert_same(results[0], model(*inputs))
    assert torch.equal(*results)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


EDITS = {  # that extensions make to one layer
    "hook": lambda layer: layer.register_forward_hook(lambda layer, inputs, output: 2 * output),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda layer, inputs: (inputs[0].tanh(), *inputs[1:])),
    "forward": lambda layer: setattr(layer, "forward", doubled(layer.forward)),
}


def know(monkeypatch, role, function, host, name=""):
    """Put a stand-in for a host's function into the table of known code."""
    monkeypatch.setitem(known.of(role), known.digest(function), Known(FAMILIES[host.lower()], name, ()))


def overflowing(weights, block="mid.block_1"):
    """A VAE's state dict, in which each middle block adds far more to the residual stream than fp16 can hold.

    As in SDXL's, no weight and no activation inside a block overflows.
    """
    shares = {"norm2": 2**7, "conv2": 2**11}
    factors = {f"{block}.{layer}.{part}": share for layer, share in shares.items() for part in ("weight", "bias")}
    return {
        key: value * next((n for name, n in factors.items() if key.endswith(name)), 1) for key, value in weights.items()
    }


def pad_with(model, mode):
    for layer in model.modules():
        if type(layer) is nn.Conv2d:  # as A1111's Tiling does
            layer.padding_mode = mode
