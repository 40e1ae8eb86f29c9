"""Tell Forge how much memory its VAE needs under FastNorm. Forge unloads the UNet until that much is free."""

import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ... import runner
from ...patching.rules import vae as rules
from ..protocols import ForgeVae

_QUESTIONS = {"decoder": "memory_used_decode", "encoder": "memory_used_encode"}


def answer_for(vae: ForgeVae, manager: ModuleType) -> None:
    """Replace the wrapper's estimates of memory by FastNorm's, or put its own back where FastNorm is off."""
    for name, question in _QUESTIONS.items():
        part, stock = getattr(vae.first_stage_model, name, None), getattr(vae, question, None)
        if type(stock) is _Answer:
            setattr(vae, question, stock := stock.stock)
        if stock and part is not None and _patched(vae, part):
            setattr(vae, question, _Answer(vae, name, stock, manager))


def _patched(vae: ForgeVae, part: nn.Module) -> object:
    """Return the module that hands the part's work to the runner, or a false value if there is none."""
    return vae.first_stage_model if rules.WHOLE_VAE.is_on(vae.first_stage_model) else rules.is_reached(part) and part


class _Answer:
    """An estimate of memory that looks at the model anew at each call, because the wrapper's clones share it."""

    def __init__(
        self, vae: ForgeVae, name: str, stock: Callable[[Sequence[int], torch.dtype], float], manager: ModuleType
    ) -> None:
        self._vae, self._name, self.stock, self._manager = weakref.ref(vae), name, stock, manager

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype) -> float:
        vae, usual = self._vae(), self.stock(shape, dtype)
        part: Any = vae and getattr(vae.first_stage_model, self._name)
        if not (vae and _patched(vae, part)) or "forward" in vars(part):
            return usual
        runner.state_of(part).make_room = lambda needed: self._make_room(min(needed, usual))
        return runner.estimate(part, shape, vae.device, dtype, usual)

    def _make_room(self, needed: float) -> None:
        """Unload models as Forge would have without FastNorm.

        Otherwise Forge would go on to tiles, which give another picture.
        """
        if vae := self._vae():
            self._manager.load_models_gpu([vae.patcher], memory_required=needed)
