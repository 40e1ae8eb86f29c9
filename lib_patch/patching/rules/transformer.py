"""SpatialTransformer with views where the stock one copies: channels-last pixels already are its tokens.

A1111 replaces ldm's with one of its own that copies nothing either.
"""

from typing import Any

from torch import Tensor

from .. import edits, known

FORMULAS = {
    "33a48e98e973bde5": "ldm",
    "3e9bc38ab3c97224": "sgm",
    "1eb98177ba0903e5": "Forge",
    "26cfa904a099c2f0": "reForge",
}


def _forward(module: Any, stock: Any, x: Tensor, context: Any = None, transformer_options: Any = None) -> Tensor:
    origin, blocks = FORMULAS[known.formula(stock) or ""], module.transformer_blocks
    contexts = context if isinstance(context, list) else [context]
    options = {} if transformer_options is None else transformer_options  # the forks tell patches where they are
    keywords = {} if origin in known.LIBRARIES else {"transformer_options": options}
    if origin == "reForge":
        options["activations_shape"] = list(x.shape)

    h = module.norm(x)
    h = module.proj_in(_to_tokens(h)) if module.use_linear else _to_tokens(module.proj_in(h))
    for index, block in enumerate(blocks):
        options["block_index"] = index
        h = block(h, context=contexts[index if len(contexts) > 1 else 0], **keywords)
    h = _to_image(module.proj_out(h), x) if module.use_linear else module.proj_out(_to_image(h, x))
    return h + x


def _to_tokens(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(1, 2).contiguous()


def _to_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


RULES = (
    edits.override(
        "spatial transformer",
        "SpatialTransformer.forward",
        FORMULAS,
        _forward,
        lambda _, options: options.channels_last,
    ),
)
