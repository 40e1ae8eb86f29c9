"""SpatialTransformer and diffusers' Transformer2DModel with views for copies: channels-last pixels are their tokens."""

from typing import Any

import torch
from torch import Tensor

from ...ops.residual import RESIDUAL
from ...runtime import torch_compat
from .. import edits, known
from . import epilogues, layers, transformer_block
from .resblock import folds_biases

_FORMULAS = known.of("spatial transformer")


def _forward(module: Any, stock: Any, x: Tensor, context: Any = None, transformer_options: Any = None) -> Tensor:
    host, parts = _FORMULAS[known.formula(stock)].host, torch_compat.children(module)
    contexts = context if isinstance(context, list) else [context]
    options = {} if transformer_options is None else transformer_options  # the forks tell patches where they are
    keywords = {} if host in known.LIBRARIES else {"transformer_options": options}
    if host == "reForge":
        options["activations_shape"] = list(x.shape)

    fuses = module.__dict__[edits.RECORD]["fuse"] and edits.may_fuse(x)

    def project(name: str, h: Tensor) -> Tensor:
        return layers.run(parts[name], h)[0] if fuses else parts[name](h)

    h = parts["norm"](x)
    h = project("proj_in", _to_tokens(h)) if module.use_linear else _to_tokens(project("proj_in", h))
    h = transformer_block.run(parts["transformer_blocks"], h, contexts, keywords, fuses)
    if module.use_linear:
        return _to_image(project("proj_out", h), x) + x
    if fuses and folds_biases(module, x):
        h, bias = layers.without_bias(parts["proj_out"], _to_image(h, x))
        return RESIDUAL.run("auto", (h, x, bias, None))
    return project("proj_out", _to_image(h, x)) + x


def _diffusers_output(module: Any, _: Any, hidden_states: Tensor, residual: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stock leaves channels-last here, and the next layers would each have to turn the picture round again."""
    if not (edits.may_fuse(hidden_states) and residual.is_contiguous(memory_format=torch.channels_last)):
        return NotImplemented
    if module.use_linear_projection:
        return _to_image(
            epilogues.run(module.proj_out, hidden_states, epilogues.add_to, _to_tokens(residual)), residual
        )
    return epilogues.run(module.proj_out, _to_image(hidden_states, residual), epilogues.add_to, residual)


def _to_tokens(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(1, 2).contiguous()


def _to_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.reshape(like.shape[0], *like.shape[2:], -1).permute(0, 3, 1, 2)


RULE = edits.override(
    "spatial transformer",
    "SpatialTransformer.forward",
    _FORMULAS,
    _forward,
    lambda _, options: options.channels_last,
    needs="the channels-last layout",
)
DIFFUSERS_RULE = edits.override(
    "diffusers output",
    "Transformer2DModel._get_output_for_continuous_inputs",
    known.of("diffusers output"),
    _diffusers_output,
    lambda _, options: options.channels_last and options.fuse,
    needs="fusing, and the channels-last layout",
)
