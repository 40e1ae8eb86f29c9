"""Tell Forge how much memory its VAE needs. It unloads the UNet until that much is free."""

import weakref
from typing import Any

from ... import runner
from ...patching.rules import vae as rules

_QUESTIONS = {"decoder": "memory_used_decode", "encoder": "memory_used_encode"}


def answer_for(vae: Any, manager: Any) -> None:
    """`vae` is the host's wrapper. It gets its own functions back where FastNorm is off."""
    for name, question in _QUESTIONS.items():
        part, stock = getattr(vae.first_stage_model, name, None), getattr(vae, question, None)
        if type(stock) is _Answer:
            setattr(vae, question, stock := stock.stock)
        if stock and part is not None and _patched(vae, part):
            setattr(vae, question, _Answer(vae, name, stock, manager))


def _patched(vae: Any, part: Any) -> Any:
    """The module that hands that part's work to the runner, if any does."""
    return vae.first_stage_model if rules.WHOLE_VAE.is_on(vae.first_stage_model) else rules.is_reached(part) and part


class _Answer:
    """The wrapper's clones share it, so it looks at the model anew each time."""

    def __init__(self, vae: Any, name: str, stock: Any, manager: Any) -> None:
        self._vae, self._name, self.stock, self._manager = weakref.ref(vae), name, stock, manager

    def __call__(self, shape: Any, dtype: Any) -> float:
        vae, usual = self._vae(), self.stock(shape, dtype)
        part: Any = vae and getattr(vae.first_stage_model, self._name)
        if not (vae and _patched(vae, part)) or "forward" in vars(part):
            return usual
        runner.state_of(part).make_room = lambda needed: self._make_room(min(needed, usual))
        return runner.estimate(part, shape, vae.device, dtype, usual)

    def _make_room(self, needed: float) -> None:
        """As it would have done without us. Otherwise it would go on to tiles, which give another picture."""
        if vae := self._vae():
            self._manager.load_models_gpu([vae.patcher], memory_required=needed)
