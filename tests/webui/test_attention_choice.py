"""The host's attention, and the less exact sums. tests/host/test_pictures.py runs the real A1111's."""

import sys
from types import SimpleNamespace

import pytest
import torch

from support import models

FUNCTIONS = {
    "Doggettx": "split_cross_attention_forward",
    "InvokeAI": "split_cross_attention_forward_invokeAI",
    "sdp": "scaled_dot_product_attention_forward",
    "xformers": "xformers_attention_forward",
}
ATTENTION, X = models.library("ldm", "attention").CrossAttention(8, heads=2, dim_head=4), torch.ones(1, 3, 8)


@pytest.fixture
def hijack(host, monkeypatch):
    """Its classes' forwards return the optimizers' names."""
    forwards = {name: lambda *_, name=name: name for name in FUNCTIONS}
    optimizers = {name: SimpleNamespace(name=name, cmd_opt=f"opt_{name}") for name in FUNCTIONS}
    found = SimpleNamespace(optimizers=list(optimizers.values()), classes=[])
    monkeypatch.setitem(sys.modules, "modules.sd_hijack", found)
    monkeypatch.setitem(
        sys.modules,
        "modules.sd_hijack_optimizations",
        SimpleNamespace(**{v: forwards[k] for k, v in FUNCTIONS.items()}),
    )
    for library in ("ldm", "sgm"):
        found.classes.append(type("CrossAttention", (), {}))
        monkeypatch.setitem(
            sys.modules, f"{library}.modules.attention", SimpleNamespace(CrossAttention=found.classes[-1])
        )

    def choose(name):
        found.current_optimizer = optimizers[name]
        for cls in found.classes:
            cls.forward = forwards[name]

    def runs():
        host.generate()
        names = [cls.forward(ATTENTION, X) for cls in found.classes]
        assert names == [host.status()["attention"]] * 2
        return names[0]

    found.choose, found.runs = choose, runs
    choose("InvokeAI")
    host.load_scripts()
    return found


def test_automatic_gets_sdp_while_fastnorm_is_on(host, hijack):
    assert hijack.runs() == "sdp"
    hijack.choose("InvokeAI")  # as at each load
    assert hijack.runs() == "sdp"
    for key in ("fastnorm_enabled", "fastnorm_attention"):
        for host.options[key], expected in ((False, "InvokeAI"), (True, "sdp")):
            assert hijack.runs() == expected
    host.fire("script_unloaded")
    assert hijack.classes[0].forward() == "InvokeAI"


def test_a_forward_that_an_extension_handed_back_follows_the_toggle(host, hijack):
    functions = sys.modules["modules.sd_hijack_optimizations"]
    slow = functions.split_cross_attention_forward_invokeAI = lambda *_: "slow"
    functions.scaled_dot_product_attention_forward = lambda *_: "sdp"
    cls = type("CrossAttention", (type(ATTENTION),), {"forward": slow})
    sys.modules["ldm.modules.attention"].CrossAttention = cls
    host.load_model()
    handed_back, in_use = host.unet.extras = torch.nn.ModuleList([cls(8, heads=2, dim_head=4), cls(8)])
    in_use.forward = lambda: "theirs"
    for host.options["fastnorm_enabled"], expected in ((True, "sdp"), (False, "slow"), (True, "sdp")):
        host.generate()
        assert (handed_back(X), in_use()) == (expected, "theirs")
        handed_back.forward = handed_back.forward


@pytest.mark.parametrize("oddity", ["mask", "scale", "width", "hook"])
def test_a_call_that_sdp_would_answer_otherwise_keeps_the_hosts_choice(hijack, oddity):
    """A1111's SDP fails on a mask, which its usual attention ignores."""
    layer = type(ATTENTION)(8, heads=2, dim_head=6 if oddity == "width" else 4)
    layer.scale *= 2 if oddity == "scale" else 1
    if oddity == "hook":
        layer.to_out.register_forward_hook(print)
    assert hijack.runs() == "sdp"
    assert hijack.classes[0].forward(layer, X, X, X if oddity == "mask" else None) == "InvokeAI"


@pytest.mark.parametrize("how", ["setting", "flag", "upcast"])
def test_the_users_choice_wins(host, hijack, how):
    host.flags.opt_InvokeAI, host.options["upcast_attn"] = how == "flag", how == "upcast"
    host.options["cross_attention_optimization"] = "InvokeAI" if how == "setting" else "Automatic"
    assert hijack.runs() == "InvokeAI"


def test_sdp_chosen_by_hand_stays_when_fastnorm_goes(host, hijack):
    host.options.update(cross_attention_optimization="sdp", fastnorm_enabled=False)
    hijack.choose("sdp")
    assert hijack.runs() == "sdp"


@pytest.mark.parametrize(
    ("name", "automatic", "expected"),
    [("RTX 3060", "Doggettx", "sdp"), ("RTX 3060", "xformers", "xformers"), ("Radeon RX 7900", "Doggettx", "Doggettx")],
)
def test_on_a_card(card, host, hijack, name, automatic, expected):
    card.name, host.devices.device = name, torch.device("cuda")
    hijack.choose(automatic)
    assert hijack.runs() == expected


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch has no fp16 accumulation")
@pytest.mark.usefixtures("no_grad")
def test_fp16_sums_hold_for_the_unets_call_alone(card, host):
    host.devices.device, seen, matmul = torch.device("cuda"), [], torch.backends.cuda.matmul
    host.load_scripts()
    host.load_model()
    host.unet.out.register_forward_hook(lambda *_: seen.append(matmul.allow_fp16_accumulation))
    for host.options["fastnorm_fp16_sums"] in (True, False):
        assert host.generate().get("FastNorm fp16 sums") == (host.options["fastnorm_fp16_sums"] or None)
        host.unet(*models.unet()[1])
        with pytest.raises(RuntimeError):
            host.unet(torch.ones(2, 3, 8, 8), torch.ones(2))
        assert not matmul.allow_fp16_accumulation
    assert seen == [True, False]


def test_fp16_sums_with_no_card(host, caplog):
    host.options["fastnorm_fp16_sums"] = True
    host.load_scripts()
    assert "FastNorm fp16 sums" not in host.generate()
    assert ["need an NVIDIA card" in line for line in caplog.messages] == [True]


def test_the_vae_gets_sdp_only_while_it_is_recorded(host, hijack, monkeypatch):
    cls, functions, calls = (
        models.library("ldm", "diffusionmodules.model").AttnBlock,
        sys.modules["modules.sd_hijack_optimizations"],
        [],
    )
    slow = functions.cross_attention_attnblock_forward = lambda _, x: calls.append("slow") or x
    functions.sdp_attnblock_forward = lambda _, x: calls.append("sdp") or x
    monkeypatch.setattr(cls, "forward", slow)
    monkeypatch.setitem(sys.modules, "sgm.modules.diffusionmodules.model", SimpleNamespace(AttnBlock=cls))
    host.load_model()
    for is_on in (True, False):
        host.generate(torch.randn(1, 4, 8, 8), fastnorm_vae=is_on)
    assert calls[0] == "sdp" != calls[-1]
    host.fire("script_unloaded")
    assert cls.forward is slow
