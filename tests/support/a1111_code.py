"""Functions from a real A1111's files, which cannot be imported without starting it, and stand-ins for them."""

import inspect
import math
from pathlib import Path
from types import FunctionType, SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from . import models

LAYERS = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm)
shared = hypernetwork = originals = None  # as the globals of A1111's attention and LoRA code
loaded_networks = []


def _functions_in(file, **scope):
    """Every default is None, as in those that we call."""
    scope["__builtins__"] = __builtins__
    for code in filter(inspect.iscode, compile(file.read_text(encoding="utf-8"), file, "exec").co_consts):
        scope[code.co_name] = FunctionType(code, scope, argdefs=(None,) * code.co_argcount)
    return scope


def loras(webui):
    """The names in networks.py, with no LoRA loaded."""
    return _functions_in(
        Path(webui, "extensions-builtin/Lora/networks.py"),
        shared=SimpleNamespace(opts=SimpleNamespace(lora_functional=False)),
        originals=SimpleNamespace(**{f"{cls.__name__}_forward": cls.forward for cls in LAYERS}),
        loaded_networks=[],
        __name__="networks",
    )


def sdp(webui):
    """The forward of its scaled dot-product attention, with no hypernetwork loaded."""
    return _functions_in(
        Path(webui, "modules/sd_hijack_optimizations.py"),
        torch=torch,
        __name__="modules.sd_hijack_optimizations",
        default=FunctionType(default.__code__, {"__name__": "ldm.util"}),
        shared=SimpleNamespace(opts=SimpleNamespace(upcast_attn=False), loaded_hypernetworks=[]),
        hypernetwork=SimpleNamespace(
            **_functions_in(
                Path(webui, "modules/hypernetworks/hypernetwork.py"), __name__="modules.hypernetworks.hypernetwork"
            )
        ),
    )["scaled_dot_product_attention_forward"]


def _like_a1111s(self, x, context=None, **_):
    sources = hypernetwork.apply_hypernetworks(shared.loaded_hypernetworks, x if context is None else context)
    q, k, v = (
        layer(source).unflatten(2, (self.heads, -1)).transpose(1, 2)
        for layer, source in zip((self.to_q, self.to_k, self.to_v), (x, *sources), strict=True)
    )
    return self.to_out[1](self.to_out[0](functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))


def apply_hypernetworks(loaded, x):
    return x, x


def default(value, other):
    return other if value is None else value


def stand_in_for_sdp(monkeypatch):
    options = SimpleNamespace(upcast_attn=False, lora_functional=False)
    monkeypatch.setitem(globals(), "shared", SimpleNamespace(opts=options, loaded_hypernetworks=[]))
    monkeypatch.setitem(globals(), "hypernetwork", SimpleNamespace(apply_hypernetworks=apply_hypernetworks))
    models.know(monkeypatch, "attention", _like_a1111s, "A1111")
    models.know(monkeypatch, "replayable", apply_hypernetworks, "A1111")
    return _like_a1111s


def network_apply_weights(layer):
    """With no LoRA loaded, each layer still looks for one. A LoRA here scales the weights, lazily and in place."""
    names = ("network_layer_name", "network_current_names", "network_weights_backup", "network_bias_backup")
    _, current, _, _ = [getattr(layer, name, ()) for name in names]
    if current != (wanted := tuple(lora.multiplier for lora in loaded_networks)):
        layer.weight.mul_(math.prod(wanted) / math.prod(current))
        layer.network_current_names = wanted


def stand_ins_for_loras(monkeypatch, are_known):
    """A forward for each of `LAYERS`. They differ in their text, as the table tells them apart by that."""
    stand_in_for_sdp(monkeypatch)
    monkeypatch.setitem(globals(), "originals", SimpleNamespace(**{f"{c.__name__}_forward": c.forward for c in LAYERS}))
    forwards = {
        nn.Linear: lambda layer, x: _with_loras(originals.Linear_forward, layer, x),
        nn.Conv2d: lambda layer, x: _with_loras(originals.Conv2d_forward, layer, x),
        nn.GroupNorm: lambda layer, x: _with_loras(originals.GroupNorm_forward, layer, x),
        nn.LayerNorm: lambda layer, x: _with_loras(originals.LayerNorm_forward, layer, x),
    }
    for cls in LAYERS if are_known else ():
        models.know(monkeypatch, "layer", forwards[cls], "A1111", f"network_{cls.__name__}_forward")
    for helper in (_with_loras, network_apply_weights):
        models.know(monkeypatch, "replayable", helper, "A1111")
    return forwards


def _with_loras(forward, layer, x):
    network_apply_weights(layer)
    return forward(layer, x)
