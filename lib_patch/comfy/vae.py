"""A copy of ComfyUI's VAE that runs from a record. Both share one model, which is never changed."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from comfy import model_management
from torch import Tensor

from .. import runner
from ..ops import channels_last
from ..patching import known
from ..patching.edits import stock_class
from ..patching.rules.vae import is_part
from ..runtime import torch_compat
from .progress import bar

_PARTS = {"decode": "decoder", "encode": "encoder"}


def with_runner(vae: Any, low_memory: bool | None, show: Callable[[str], None]) -> Any:
    """`show` puts a line on the node."""
    if type(vae.first_stage_model) is _Model:
        vae = vae.first_stage_model.stock
    parts = {kind: getattr(vae.first_stage_model, kind.lower(), None) for kind in ("Decoder", "Encoder")}
    are_known = all(isinstance(part, torch.nn.Module) and is_part(part, kind) for kind, part in parts.items())
    if not (are_known or known.family_of(stock_class(vae.first_stage_model), "video_vaes")):
        show("FastNorm does not know this kind of VAE, so ComfyUI's own code runs.")
        return vae
    ours, model = copy.copy(vae), _Model(vae, low_memory, show)
    ours.first_stage_model = model
    for verb in _PARTS:
        setattr(ours, f"memory_used_{verb}", functools.partial(model.estimate, verb))
    return ours


class _Model:
    """Stands for the VAE's model, to which it passes on all but a decode and an encode."""

    def __init__(self, stock: Any, low_memory: bool | None, show: Callable[[str], None]) -> None:
        self.stock, self._low_memory, self._show = stock, low_memory, show

    def __getattr__(self, name: str) -> Any:
        if name == "stock":  # while it is being copied
            raise AttributeError(name)
        found = getattr(self.stock.first_stage_model, name)
        return functools.partial(self._run, name, found) if name in _PARTS else found

    def estimate(self, verb: str, shape: Any, dtype: torch.dtype) -> float:
        """ComfyUI unloads other models until so much is free."""
        usual = getattr(self.stock, f"memory_used_{verb}")(shape, dtype)
        return runner.estimate(getattr(self, _PARTS[verb]), shape, self.stock.device, dtype, usual)

    def _run(self, verb: str, method: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        part = getattr(self, _PARTS[verb])

        def make_room(needed: float) -> None:
            """As it would have done without us. Otherwise it would go on to tiles, which give another picture."""
            usual = min(needed, getattr(self.stock, f"memory_used_{verb}")(x.shape, x.dtype))
            model_management.load_models_gpu([self.stock.patcher], usual, force_full_load=self.stock.disable_offload)

        def prepare() -> contextlib.AbstractContextManager[runner.Options]:
            """ComfyUI may serve a weight from memory that it takes back after the call, where torch cannot see that."""
            lasting = frozenset(map(torch_compat.memory_of, filter(_is_plain, self.parameters())))
            is_last = channels_last.pays_on(x.device, x.dtype)
            options = runner.Options(
                low_memory=self._low_memory,
                channels_last=is_last,
                wide_attention=verb == "encode",
                progress=bar(),
                make_room=make_room,
                lasting=lasting,
            )
            return contextlib.nullcontext(options)

        call = functools.partial(method, x, *args, **kwargs)
        try:
            return runner.run_vae(part, call, prepare)
        finally:
            self._show(f"Last {verb}: {_in_words((runner.last_run(part) or runner.Run()).as_dict())}")


def _is_plain(parameter: Any) -> bool:
    return type(parameter) is torch.nn.Parameter and type(parameter.data) is Tensor


def _in_words(run: dict[str, Any]) -> str:
    if run["why_not"]:
        return f"not by FastNorm, as {run['why_not']}"
    way = f"in {run['strips']} strips" if run["strips"] else "whole"
    in_ram = f" on the card, with {run['parked'] / 1e6:.0f} MB parked in RAM" if run["parked"] else ""
    precision = run["dtype"] + " without overflow" * run["scaled"]
    return f"{run['width']} x {run['height']}, {way}, {precision}, in about {run['bytes'] / 1e6:.0f} MB{in_ram}"
