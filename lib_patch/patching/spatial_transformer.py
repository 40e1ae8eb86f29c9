"""SpatialTransformer with views where the stock one copies: channels-last pixels already are its tokens."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import classes


class ChannelsLastTransformer(classes.Mixin):
    @classes.override
    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        if not classes.has_own_method(self._fastnorm_stock, "forward"):  # A1111's own, for ldm, copies nothing
            return super().forward(x, context)
        return _transform(self, x, context, lambda index: {})


class ChannelsLastForkTransformer(classes.Mixin):
    """The Forge family also tells each block's patches where they are."""

    @classes.override
    def forward(self, x: Tensor, context: Any = None, transformer_options: dict[str, Any] | None = None) -> Tensor:
        options = {} if transformer_options is None else transformer_options
        if not classes.has_own_method(self._fastnorm_stock, "forward"):
            return super().forward(x, context, options)

        def keywords(index: int) -> dict[str, Any]:
            options.update(activations_shape=list(x.shape), block_index=index)
            return {"transformer_options": options}

        return _transform(self, x, context, keywords)


def _transform(module: Any, x: Tensor, context: Any, keywords: Callable[[int], dict[str, Any]]) -> Tensor:
    contexts = context if isinstance(context, list) else [context]
    linear = getattr(module, "use_linear", False)

    h = module.norm(x)
    h = module.proj_in(_to_tokens(h)) if linear else _to_tokens(module.proj_in(h))
    for index, block in enumerate(module.transformer_blocks):
        h = block(h, context=contexts[index if len(contexts) > 1 else 0], **keywords(index))
    h = _to_image(module.proj_out(h), x) if linear else module.proj_out(_to_image(h, x))
    return h + x


def _to_tokens(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(1, 2).contiguous()


def _to_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)
