"""The rewrites that only a card gets are tested here on the emulated card."""

import collections
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from lib_patch import apply
from lib_patch.patching.rules import layers
from lib_patch.runtime.cuda import self_check
from lib_patch.runtime.cuda.errors import CudaError
from lib_patch.self_checks import on_card
from support import emulator, models
from support.models import EDITS, assert_as_stock

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad", "card")]
each_model = pytest.mark.parametrize("build", [models.unet, lambda: models.vae("Decoder")], ids=["unet", "decoder"])


def kernels(card):
    return collections.Counter(kernel.partition("_")[0] for kernel, *_ in card.launches())


def wrapped(monkeypatch, wrapper, cls=nn.Conv2d):
    stock = cls.forward
    monkeypatch.setattr(cls, "forward", lambda self, x: wrapper(stock, self, x))


@pytest.mark.parametrize("known_forward", [True, False])
@pytest.mark.parametrize("padding", ["zeros", "circular", "reflect"])
def test_every_rewrite_runs(card, monkeypatch, known_forward, padding):
    model, inputs = models.unet()
    apply(model)
    for layer in model.modules():
        if type(layer) is nn.Conv2d:
            layer.padding_mode = padding
    for cls in () if known_forward else (nn.Conv2d, nn.GroupNorm):
        wrapped(monkeypatch, lambda stock, self, x: stock(self, x), cls)
    assert_as_stock(model, inputs)
    when_last = {"residual": 2 * (8 + 7)} | ({} if padding == "reflect" else {"upsample": 2})
    assert kernels(card) == {"whole": 2 * 24, "geglu": 2 * 7} | (when_last if known_forward else {})


def for_this_call(stock, self, x):
    for parameter in self.parameters():
        parameter.mul_(2)
    y = stock(self, x)
    for parameter in self.parameters():
        parameter.div_(2)
    return y


def swapped(afterwards):
    def forward(stock, self, x):
        own = [parameter.data for parameter in self.parameters()]
        for parameter in self.parameters():
            parameter.data = 1.5 * parameter.data
        y = stock(self, x)
        for parameter, data in zip(self.parameters(), own, strict=True):
            parameter.data = data
        return afterwards(x, y)

    return forward


def with_a_new_bias(stock, self, x):
    self.bias = nn.Parameter(torch.linspace(-1, 1, self.out_channels))
    return stock(self, x)


LORAS = {
    "merged for the call": for_this_call,
    "makes a bias": with_a_new_bias,
    "casts": lambda stock, self, x: self._conv_forward(x, 2 * self.weight, 2 * self.bias),
    "adds a second layer": lambda stock, self, x: stock(self, x) + self._conv_forward(x, self.weight / 2, None),
    "scales in place": lambda stock, self, x: stock(self, x).mul_(0.9),
    "changes the input": lambda stock, self, x: stock(self, x.tanh()),
}


@each_model
@pytest.mark.parametrize("lora", LORAS.values(), ids=LORAS)
def test_a_lora_inside_the_forward(build, lora, monkeypatch):
    model, inputs = build()
    apply(model)
    model(*inputs)
    wrapped(monkeypatch, lora)
    assert_as_stock(model, inputs)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize(
    "name",
    [
        *("0.in_layers.2", "0.emb_layers", "0.emb_layers.0", "0.out_layers.2", "0.out_layers.3", "0.skip_connection"),
        *("1.proj_out", "1.transformer_blocks.0.ff.net", "1.transformer_blocks.0.ff.net.1", "2.conv"),
    ],
)
def test_an_edited_layer(name, edit):
    model, inputs = models.unet()
    apply(model)
    edit(model.output_blocks[1].get_submodule(name))
    assert_as_stock(model, inputs)


@pytest.mark.parametrize("name", ["interpolate", "gelu", "conv2d", "group_norm", "dropout", "silu"])
def test_a_function_replaced_after_apply(name, monkeypatch):
    model, inputs = models.unet()
    apply(model)
    stock = getattr(functional, name)
    monkeypatch.setattr(functional, name, lambda *a, **k: 1.1 * stock(*a, **k))
    assert_as_stock(model, inputs)


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.GroupNorm, nn.Linear])
@pytest.mark.parametrize("afterwards", [lambda x, y: y[: x.shape[0]], lambda x, y: y.contiguous()])
def test_weights_swapped_for_one_call(cls, afterwards, monkeypatch):
    model, inputs = models.unet()
    apply(model)
    wrapped(monkeypatch, swapped(afterwards), cls)
    assert_as_stock(model, inputs)


def test_torchs_own_method_set_on_each_layer_keeps_the_fast_paths(card):
    """An extension for asymmetric tiling does so, merely by being installed."""
    model, inputs = models.unet()
    apply(model)
    for layer in (layer for layer in model.modules() if type(layer) is nn.Conv2d):
        layer._conv_forward = nn.Conv2d._conv_forward.__get__(layer)
    assert layers.without_bias(model.out[2], torch.randn(1, 64, 3, 3))[1] is model.out[2].bias
    assert_as_stock(model, inputs)
    assert kernels(card)["upsample"] == 2


def test_another_layers_method_is_followed():
    model, inputs = models.unet()
    apply(model)
    model.middle_block[0].in_layers[2]._conv_forward = nn.Conv2d(1, 1, 3, padding=2, dilation=2)._conv_forward
    assert_as_stock(model, inputs)


@pytest.mark.parametrize("reach", [lambda x: x, lambda x: x.data])
def test_an_embedding_edited_between_blocks(reach):
    model, inputs = models.unet()
    apply(model)

    def edit(_, args):
        reach(args[1]).mul_(2)

    model.middle_block.register_forward_pre_hook(edit)
    assert_as_stock(model, inputs)


@pytest.mark.parametrize("functional_lora", [False, True])
def test_a1111s_lora_wrapper_is_followed_without_being_called(monkeypatch, functional_lora, tmp_path):
    (file := tmp_path / "networks.py").write_text(
        "def forward(self, x):\n"
        "    calls.append(self)\n"
        "    if shared.opts.lora_functional:\n"
        "        return 2 * originals.Conv2d_forward(self, x)\n"
        "    network_apply_weights(self)\n"
        "    return originals.Conv2d_forward(self, x)\n"
    )
    networks, space = models.imported(file, "networks"), type("Space", (), {})
    networks.calls, networks.shared, networks.originals = [], space(), space()
    networks.shared.opts, networks.originals.Conv2d_forward = space(), nn.Conv2d.forward
    networks.shared.opts.lora_functional = functional_lora
    networks.network_apply_weights = lambda layer: layer.bias.fill_(0.3)
    models.know(monkeypatch, "layer", networks.forward, "A1111", "network_Conv2d_forward")
    monkeypatch.setattr(nn.Conv2d, "forward", networks.forward)
    block, inputs = models.res_block()
    apply(block, channels_last=True)
    assert_as_stock(block, [inputs[0].contiguous(memory_format=torch.channels_last), inputs[1]])
    assert len(networks.calls) == (9 if functional_lora else 3)


@pytest.mark.parametrize("name", ["residual", "upsample", "geglu"])
def test_a_rewrite_that_fails_its_self_check_is_switched_off_alone(card, name, caplog):
    def require_pass(_, operation):
        if operation == name:
            raise CudaError(f"the self-check of {operation} failed: planted fault")

    model, inputs = models.unet()
    apply(model)
    with mock.patch.object(self_check, "require_pass", require_pass):  # `monkeypatch` would outlast the card
        assert_as_stock(model, inputs)
    assert set(kernels(card)) == {"whole", "residual", "upsample", "geglu"} - {name}
    assert [f"{name} failed: planted fault" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize("name", ["residual", "upsample", "geglu"])
def test_the_self_check_catches_a_wrong_block(name, monkeypatch):
    on_card.try_on(emulator.CPU, name)
    kernel = emulator.KERNELS[name]
    monkeypatch.setattr(kernel, "plan", lambda *a, plan=kernel.plan: lambda *b: 1.01 * plan(*a)(*b))
    emulator.OPERATIONS[name].forget()
    with pytest.raises(CudaError, match="rewritten block is off"):
        on_card.try_on(emulator.CPU, name)
