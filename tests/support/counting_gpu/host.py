"""Stable Diffusion's models at full size on the counting GPU, under stand-ins for what A1111 puts in their path."""

import contextlib
import io
import operator
from types import MethodType, SimpleNamespace

import torch
from torch import nn

import lib_patch
from lib_patch.cli.bench import libraries, workloads
from lib_patch.patching.families import ldm
from lib_patch.runtime.undo import UndoLog

from .. import a1111_code, models

MODES = {  # autocast, and the options for `apply`
    "stock": (True, None),
    "stock half": (False, None),
    "FastNorm": (True, {}),
    "FastNorm half": (False, {}),
    "  ControlNet": (False, {}),
    "  with a hook": (False, {}),
    "no replay": (True, {"replay": False}),
    "no replay half": (False, {"replay": False}),
    "  weights held": (False, {"replay": False}),
}
VAE_MODES = ("stock", "stock half", "FastNorm", "FastNorm half", "  with a hook")
_HalfNorm = type("GroupNorm32", (nn.GroupNorm,), {"forward": ldm.without_upcast})


def wrap_as_a1111(webui, is_known):
    """Give the layers that A1111's own LoRA code, or a stand-in. Return its SDP attention, or a stand-in."""
    for_good, scope = SimpleNamespace(setitem=operator.setitem), webui and a1111_code.loras(webui)
    models.know(for_good, "replayable", _timestep_embedding, "A1111")
    models.know(for_good, "neighbour", _controlled, "A1111")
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


def _controlled(self, x, steps, context, y=None):
    """As the ControlNet extension does, this takes the place of the UNet's forward and adds to each skip."""
    embedding, skips = self.time_embed(_timestep_embedding(steps, self.model_channels)), []
    embedding = embedding if y is None else embedding + self.label_emb(y)
    for block in self.input_blocks:
        skips.append(x := block(x, embedding, context))
    x = self.middle_block(x, embedding, context)
    for block in self.output_blocks:
        x = block(torch.cat([x, skips[-1] + skips.pop()], 1), embedding, context)
    return self.out(x)


def hook_a_block(model):
    """The middle one, which in SDXL is among the largest."""
    middle = model.middle_block[1] if hasattr(model, "middle_block") else next(model.children())
    middle.register_forward_hook(lambda *_: None)


def build(name, mode, attention):
    """Return a function that makes one call of the workload."""
    autocast, options = MODES[mode]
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
            layer.__class__ = nn.GroupNorm if options is None else _HalfNorm
    if options is not None:
        report = lib_patch.apply(model, **options)
        assert (report.channels_last, report.packed_layers) == (True, 0)
    if mode == "  with a hook":
        hook_a_block(model)
    if mode == "  ControlNet":
        model.forward = MethodType(_controlled, model)

    def call(held=model.state_dict() if mode == "  weights held" else None):  # noqa: B008
        with torch.autocast("cuda", enabled=autocast and is_unet):  # A1111 decodes with none
            return model(*inputs)

    return call
