"""SpatialTransformer with views where the stock one copies: channels-last pixels already are its tokens."""

from typing import Any

from torch import Tensor

from ...ops.residual import RESIDUAL
from ...runtime import torch_compat
from .. import edits, known
from ..shortcut import Calls
from . import transformer_block
from .bias import folds_biases, without_bias

FORMULAS = {
    "33a48e98e973bde5": "ldm",
    "3e9bc38ab3c97224": "sgm",
    "1eb98177ba0903e5": "Forge",
    "26cfa904a099c2f0": "reForge",
}


def _forward(module: Any, stock: Any, x: Tensor, context: Any = None, transformer_options: Any = None) -> Tensor:
    origin, parts = FORMULAS[known.formula(stock) or ""], torch_compat.children(module)
    contexts = context if isinstance(context, list) else [context]
    options = {} if transformer_options is None else transformer_options  # the forks tell patches where they are
    keywords = {} if origin in known.LIBRARIES else {"transformer_options": options}
    if origin == "reForge":
        options["activations_shape"] = list(x.shape)

    may_fuse = module.__dict__[edits.RECORD]["fuse"] and edits.may_fuse(x)
    calls = Calls() if may_fuse and not keywords else None
    h = parts["norm"](x)
    h = parts["proj_in"](_to_tokens(h)) if module.use_linear else _to_tokens(parts["proj_in"](h))
    for index, block in enumerate(parts["transformer_blocks"]):
        options["block_index"] = index
        given = contexts[index if len(contexts) > 1 else 0]
        h = transformer_block.run(block, h, given, calls) if calls else block(h, context=given, **keywords)
    if module.use_linear:
        return _to_image(parts["proj_out"](h), x) + x
    if may_fuse and folds_biases(module, x):
        h, bias = without_bias(parts["proj_out"], _to_image(h, x))
        return RESIDUAL.run("auto", (h, x, bias, None))
    return parts["proj_out"](_to_image(h, x)) + x


def _to_tokens(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(1, 2).contiguous()


def _to_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.reshape(like.shape[0], *like.shape[2:], -1).permute(0, 3, 1, 2)


RULES = (
    edits.override(
        "spatial transformer",
        "SpatialTransformer.forward",
        FORMULAS,
        _forward,
        lambda _, options: options.channels_last,
    ),
)
