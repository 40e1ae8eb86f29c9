"""The ldm classes of the Forge family, which keeps rewritten copies of them.

Unlike ldm and sgm, those copies keep changing. A method that we stand in for counts as known only while it uses
no name, key or factor beyond these. Otherwise its block stays as it is, and just its norms are swapped.
"""

from collections.abc import Callable
from typing import Any

REFORGE = "ldm_patched.ldm."  # ldm's own files follow
FORGE = ("backend.nn.unet", "backend.nn.vae")
_OPERATIONS = ("backend.operations", "ldm_patched.modules.ops")

_VOCABULARIES = {
    "ResBlock": (
        "_forward",
        "updown in_layers h_upd x_upd skip_t_emb emb_layers type dtype len shape use_scale_shift_norm out_layers "
        "th torch chunk dim exchange_temb_dims rearrange movedim skip_connection group_norm_wrapper",
    ),
    "ResnetBlock": (
        "forward",
        "norm1 swish conv1 temb_proj norm2 dropout conv2 in_channels out_channels use_conv_shortcut conv_shortcut "
        "nin_shortcut",
    ),
    "SpatialTransformer": (
        "forward",
        "isinstance list len transformer_blocks shape activations_shape norm use_linear proj_in rearrange movedim "
        "flatten reshape contiguous h w enumerate block_index context transformer_options proj_out",
    ),
}


def is_norm(cls: type) -> bool:
    """Whether this is a fork's GroupNorm, which casts its weights and then calls torch's."""
    return cls.__module__ in _OPERATIONS and cls.__name__ == "GroupNorm"


def is_known(cls: type) -> bool:
    if cls.__name__ not in _VOCABULARIES:
        return True
    method, vocabulary = _VOCABULARIES[cls.__name__]
    return hasattr(cls, method) and _words(getattr(cls, method)) <= set(vocabulary.split())


def _words(function: Callable[..., Any]) -> set[Any]:
    code = getattr(function, "__code__", None)
    if code is None:
        return {function}
    constants = [part for value in code.co_consts for part in (value if isinstance(value, tuple) else [value])]
    keys = [value for value in constants if isinstance(value, str) and value.isidentifier()]
    return {*code.co_names, *keys, *(value for value in constants if isinstance(value, float))}
