"""Let a model's second run start where its first did, after a record has failed."""

import random
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from ..runtime.torch_compat import memory_of


class Rewind:
    """Remembers the inputs, the random generators, and the tensors that the modules keep between calls."""

    def __init__(self, inputs: Iterable[Tensor] = (), modules: Iterable[nn.Module] = ()) -> None:
        self._inputs = {id(x): x for x in inputs}
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._attributes = [(vars(module), _tensors_in(vars(module))) for module in modules]
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._generators = {torch.default_generator: torch.default_generator.get_state()}
        self._cards: dict[torch.device, Tensor] = {}

    def before_write(self, tensor: Tensor) -> None:
        """Save a copy of any input that shares this tensor's memory, as the model is about to write to it."""
        for key in [key for key, x in self._inputs.items() if memory_of(x) == memory_of(tensor)]:
            x = self._inputs.pop(key)
            self._saved.append((x, x.clone()))

    def before_draw(self, generator: torch.Generator | None, device: torch.device) -> None:
        """Note the generator from which a call is about to draw: the one that it names, or else its device's."""
        if generator is not None and generator not in self._generators:
            self._generators[generator] = generator.get_state()
        elif generator is None and device.type not in ("cpu", "meta") and device not in self._cards:
            self._cards[device] = getattr(torch, device.type).get_rng_state(device)

    def restore(self) -> None:
        for x, before in self._saved:
            x.copy_(before)
        for attributes, earlier in self._attributes:
            attributes.update({k: v for k, v in earlier.items() if isinstance(attributes.get(k), Tensor)})
        for generator, state in self._generators.items():
            generator.set_state(state)
        for device, state in self._cards.items():
            getattr(torch, device.type).set_rng_state(state, device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


def _tensors_in(attributes: dict[str, object]) -> dict[str, object]:
    """Return the attributes that are tensors, and those that are None and may be waiting for a tensor."""
    return {name: value for name, value in attributes.items() if value is None or isinstance(value, Tensor)}
