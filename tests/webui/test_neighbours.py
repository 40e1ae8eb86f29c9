"""Each thing that a neighbour does to the model, in a few lines of our own. tests/host runs the real neighbours.

`lora_functional` is in test_resblock.py, and a VAE that changes dtype in test_walk.py.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lib_patch.patching.rules import widening
from support import models


def on_and_off(host, run):
    """Assert that the results match, and that the toggle gives the same bits each time round."""
    results = []
    for host.options["fastnorm_enabled"] in (True, False, True, False):
        host.generate()
        results.append(run())
    models.assert_same(*results[:2])
    assert all(map(torch.equal, results[:2], results[2:]))
    return results[0]


@pytest.fixture
def inputs(host):
    host.load_scripts()
    host.load_model()
    return models.unet()[1]


@pytest.mark.usefixtures("no_grad")
@pytest.mark.small_layers
def test_controlnet_assigns_parameters_to_blocks_that_it_builds(host, inputs, kernel_calls):
    block, (x, emb) = models.res_block()
    before = block(x, emb)
    assert [call.silu for call in kernel_calls] == [True, True]
    for layer in (block.in_layers[0], block.in_layers[2]):
        layer.weight = nn.Parameter(-layer.weight)
    assert not torch.allclose(on_and_off(host, lambda: block(x, emb)), before)


@pytest.mark.usefixtures("no_grad")
def test_controlnet_replaces_the_unets_forward_and_puts_it_back(host, inputs):
    def run():
        stock = host.unet.forward
        host.unet.forward = lambda *args: stock(*args) + 1
        try:
            return host.unet(*inputs).view(-1)
        finally:
            host.unet.forward = stock

    assert on_and_off(host, run).mean() > 0.5


@pytest.mark.usefixtures("no_grad")
def test_tiled_vae_runs_the_layers_itself(host, inputs):
    def by_hand(block, x):
        h = functional.group_norm(x, 32, block.norm1.weight, block.norm1.bias, 1e-6)
        h = block.conv1(functional.silu(h, inplace=True))
        return block.conv2(functional.silu(block.norm2(h), inplace=True)) + x

    block, x = host.vae.mid.block_1, torch.randn(1, 64, 9, 12)[..., 2:7]
    models.assert_same(on_and_off(host, lambda: by_hand(block, x)), block(x, None))


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("force_fp16", [False, True])
def test_animatediff_regroups_only_groupnorm32(host, monkeypatch, force_fp16):
    host.flags.force_fp16 = force_fp16
    host.load_scripts()
    host.load_model()
    inputs, regrouped = models.unet()[1], set()
    cls = models.library("ldm", "diffusionmodules.util").GroupNorm32

    def across_frames(norm, x, stock=cls.forward):
        regrouped.add(norm)
        return stock(norm, x.transpose(0, 1)[None])[0].transpose(0, 1)

    plain = host.unet(*inputs)
    with monkeypatch.context() as patch:
        patch.setattr(cls, "forward", across_frames)
        assert not torch.allclose(on_and_off(host, lambda: host.unet(*inputs)), plain, atol=1e-3)
    assert regrouped == {layer for layer in host.unet.modules() if type(layer).__name__ == "GroupNorm32"}
    assert len(regrouped) == 17


def test_animatediffs_layers_are_out_of_the_model_at_the_toggle(host, inputs):
    motion = nn.Sequential(nn.GroupNorm(2, 128), nn.Linear(2, 2))
    stock = models.snapshot(motion)
    host.unet.middle_block.append(motion)
    host.generate()
    assert models.snapshot(motion) != stock
    del host.unet.middle_block[-1]
    host.options["fastnorm_enabled"] = False
    host.generate()
    assert models.snapshot(motion) == stock


@pytest.mark.usefixtures("no_grad")
def test_freeu_edits_the_skip_tensors_in_place(host, inputs, monkeypatch):
    def boosting(tensors, dim, cat=torch.cat):
        if dim == 1:
            tensors[0][:, :32] *= 1 + tensors[0].mean(1, keepdim=True).view(2, -1).amax()
            tensors[1].mul_(0.5)
        return cat(tensors, dim)

    plain = host.unet(*inputs)
    monkeypatch.setattr(torch, "cat", boosting)
    assert not torch.allclose(on_and_off(host, lambda: host.unet(*inputs)), plain, atol=1e-3)


@pytest.mark.usefixtures("no_grad")
@pytest.mark.small_layers
def test_hypertile_keeps_our_forward_across_the_toggle(host, inputs):
    attention = host.unet.middle_block[1].transformer_blocks[0].attn1
    ours = attention.forward
    attention.forward = lambda x, **rest: ours(x.reshape(-1, 6, x.shape[2]), **rest).reshape(x.shape)
    on_and_off(host, lambda: host.unet(*inputs))
    host.options["fastnorm_enabled"] = True
    host.generate()
    assert widening.RULE.is_on(attention), "fp16 attention would be widened only until the first toggle"


@pytest.mark.usefixtures("no_grad")
@pytest.mark.small_layers
def test_medvram_moves_the_weights_just_before_each_call(host, inputs):
    def move(model, _):
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()

    plain = host.unet(*inputs)
    host.unet.register_forward_pre_hook(move)
    models.assert_same(on_and_off(host, lambda: host.unet(*inputs)), plain)


@pytest.mark.usefixtures("no_grad")
def test_upcast_sampling_turns_a_norms_weights_to_float32(host, inputs, monkeypatch):
    norm, x = host.unet.out[0].half(), torch.randn(2, 64, 3, 3).half()
    cls = models.library("ldm", "diffusionmodules.util").GroupNorm32
    monkeypatch.setattr(cls, "forward", lambda self, x, stock=cls.forward: stock(self.float(), x))
    actual = norm(x)
    host.fire("script_unloaded")
    torch.testing.assert_close(actual, norm(x))


def test_textual_inversion_trains_through_checkpointed_blocks(host, inputs, monkeypatch):
    def gradient():
        embedding = copy.deepcopy(inputs[2]).requires_grad_()
        host.unet(*inputs[:2], embedding).square().sum().backward()
        return embedding.grad

    cls = models.library("ldm", "diffusionmodules.openaimodel").ResBlock
    monkeypatch.setattr(cls, "forward", lambda self, *args: checkpoint(self._forward, *args, use_reentrant=True))
    assert on_and_off(host, gradient).abs().mean() > 0.01


@pytest.mark.parametrize("job", ["train-embedding", "train-hypernetwork"])
def test_training_gets_its_casting_back_under_force_fp16(host, job):
    host.flags.force_fp16, host.devices.device = True, torch.device("mps")
    host.devices.autocast = lambda disable: "no casting" if host.devices.force_fp16 else "casting"
    host.load_scripts()
    for host.shared.state.job, expected in ((job, "casting"), ("txt2img", "no casting")):
        assert host.devices.autocast() == expected


@pytest.mark.parametrize("where", ["layer", "block", "class", "hook", "pinned"])
def test_half_mode_casts_for_as_long_as_an_extensions_attention_is_in_place(host, monkeypatch, where):
    """Self-attention guidance multiplies float32 scores by half values. IP-Adapter leaves the class's own forward."""
    host.flags.force_fp16, host.devices.device = True, torch.device("mps")
    host.devices.autocast = lambda disable: "no casting" if host.devices.force_fp16 else "casting"
    host.load_scripts()
    host.load_model()
    block = host.unet.middle_block[1].transformer_blocks[0]
    theirs = models.doubled(block.attn1.forward)
    with monkeypatch.context() as patch:
        {
            "layer": lambda: patch.setitem(vars(block.attn1), "forward", theirs),
            "block": lambda: patch.setitem(vars(block), "_forward", theirs),
            "class": lambda: patch.setattr(type(block.attn1), "forward", theirs),
            "hook": lambda: patch.setitem(block.attn1._forward_hooks, 0, theirs),
            "pinned": lambda: patch.setitem(vars(block.attn1), "forward", block.attn1.forward),
        }[where]()
        assert host.devices.autocast() == ("no casting" if where == "pinned" else "casting")
    assert host.devices.autocast() == "no casting"
