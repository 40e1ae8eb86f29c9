"""Stable Diffusion's models at full size on the hollow card, under stand-ins for what A1111 puts in their path."""

import contextlib
import io
import operator
from types import SimpleNamespace

import torch
from torch import nn

import lib_patch
from lib_patch.cli.bench import libraries, workloads
from lib_patch.patching.families import ldm
from lib_patch.runtime.undo import UndoLog

from .. import a1111_code, models

MODES = {  # autocast, FastNorm
    "stock": (True, False),
    "stock half": (False, False),
    "FastNorm": (True, True),
    "FastNorm half": (False, True),
    "  weights held": (False, True),
    "  with a hook": (False, True),
}
_HalfNorm = type("GroupNorm32", (nn.GroupNorm,), {"forward": ldm.without_upcast})


def wrap_as_a1111(webui, is_known):
    """Give the layers that A1111's own LoRA code, or a stand-in. Return its SDP attention, or a stand-in."""
    for_good, scope = SimpleNamespace(setitem=operator.setitem), webui and a1111_code.loras(webui)
    models.know(for_good, "neighbour", _timestep_embedding, "A1111")
    forwards = a1111_code.stand_ins_for_loras(for_good, is_known)
    for cls in a1111_code.LAYERS:
        cls.forward = scope[f"network_{cls.__name__}_forward"] if webui else forwards[cls]
    return a1111_code.sdp(webui) if webui else a1111_code.stand_in_for_sdp(for_good) if is_known else _attention


def _timestep_embedding(steps, width, **_):
    angles = steps[:, None].float() * torch.exp(
        torch.arange(0, width // 2, dtype=torch.float32, device="cuda") * -9.2 / width
    )
    return torch.cat([angles.cos(), angles.sin()], -1).half()


def _attention(self, x, context=None, **_):
    return workloads.cross_attention(self, x, context)


def build(name, mode, attention):
    """Return a function that makes one call of the workload."""
    autocast, patched = MODES[mode]
    with torch.device("meta"), contextlib.redirect_stdout(io.StringIO()):
        model, inputs = workloads.WORKLOADS[name](False)
    model = model.eval().half().to_empty(device="cuda")
    inputs = [torch.empty(x.shape, dtype=torch.float16, device="cuda") for x in inputs]
    library = type(model).__module__.partition(".")[0]
    workloads.speed_up_ldm(UndoLog())
    libraries.load(library, "attention").CrossAttention.forward = attention
    libraries.load(library, "diffusionmodules.openaimodel").timestep_embedding = _timestep_embedding

    is_unet = hasattr(model, "time_embed")
    model.dtype = torch.float16
    for layer_name, layer in model.named_modules():
        layer.network_layer_name, layer.network_current_names = layer_name, ()
        layer.network_weights_backup = layer.network_bias_backup = None
        if not autocast and type(layer).__name__ == "GroupNorm32":
            layer.__class__ = _HalfNorm if patched else nn.GroupNorm
    if patched:
        report = lib_patch.apply(model)
        assert (report.channels_last, report.packed_layers) == (True, 0)
    if mode == "  with a hook":
        next(model.children()).register_forward_hook(lambda *_: None)

    def call(held=model.state_dict() if mode == "  weights held" else None):  # noqa: B008
        with torch.autocast("cuda", enabled=autocast and is_unet):  # A1111 decodes with none
            return model(*inputs)

    return call
