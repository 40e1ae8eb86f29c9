"""How FastNorm reads the weights of ComfyUI's layers, and pins those that dynamic VRAM pages."""

import importlib
from unittest import mock

import pytest
import torch
from torch import nn

from lib_patch.patching import layer_calls
from lib_patch.runtime.undo import UndoLog
from support import ROOT, fake_comfy, models

X = torch.randn(2, 4, 3, 3)


@pytest.fixture
def ops(monkeypatch, tmp_path):
    with fake_comfy.installed(monkeypatch, tmp_path) as host:
        host.modules["comfy"].ops = ops = models.imported(ROOT / "tests/support/comfy_ops.py", "comfy.ops")
        ops.enter_in_the_table(monkeypatch)
        yield ops


def through_the_reader(layer):
    found = layer_calls.prepared(layer, nn.GroupNorm, X)
    return found and nn.functional.group_norm(X, 2, *found)


def paged(ops, fits=True):
    layer = ops.GroupNorm(2, 4, device="meta")
    layer.comfy_cast_weights, layer._v = True, (torch.randn(4), torch.randn(4), fits)
    return layer


@pytest.mark.parametrize("mode", ["plain", "cast", "patched"])
def test_a_reader_gives_what_the_layer_uses(ops, mode):
    layer = models.seeded(ops.GroupNorm(2, 4, dtype=torch.float16 if mode == "cast" else None))
    layer.comfy_cast_weights, layer.weight_function = mode == "cast", [torch.neg] * (mode == "patched")
    assert torch.equal(through_the_reader(layer), layer(X))


def test_a_reader_looks_for_interrupt(ops):
    ops.run_every_op = mock.Mock(side_effect=InterruptedError)
    with pytest.raises(InterruptedError):
        through_the_reader(ops.GroupNorm(2, 4))


def test_paged_weights_are_read_only_while_they_are_pinned(ops):
    paging, layer, log = importlib.import_module("lib_patch.comfy.paging"), paged(ops), UndoLog()
    weight, expected = layer.weight, layer(X)
    assert through_the_reader(layer) is None
    assert paging.pin(layer, X.device, X.dtype, log)
    assert torch.equal(through_the_reader(layer), expected)
    assert ops.loans == [layer]
    assert not paging.pin(paged(ops, fits=False), X.device, X.dtype, log)
    log.undo()
    assert (ops.loans, layer.weight is weight, layer.comfy_cast_weights) == ([], True, True)


def test_the_patches_that_see_pictures():
    family, (handler, wrapper, on_tokens) = models.FAMILIES["comfyui"], (object() for _ in range(3))
    patches = {"forward_timestep_embed_patch": [(nn.Conv2d, handler)], "attn2_patch": [on_tokens]}
    options = {"patches": patches, "wrappers": {"diffusion_model": {None: [wrapper]}, "apply_model": {None: [print]}}}
    assert [*family.patches({"transformer_options": options})] == [handler, wrapper]
    assert family.is_patched({"optimized_attention_override": print}, "transformer block")
