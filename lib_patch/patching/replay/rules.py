"""The two rules that turn replay on.

They give a UNet and its blocks subclasses whose calls go to `steps` and `regions`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ...runtime import torch_compat
from ...runtime.cuda import graphs
from .. import edits, known
from . import steps
from .regions import Region
from .steps import Steps, Summary


def last_step(unet: nn.Module) -> Summary | None:
    """Return how much of the model's last step was replayed, or None before its first step and where replay is off."""
    found = vars(unet).get(edits.STATE)
    return found.replay_steps.last if found and found.replay_steps else None


def describe(unet: nn.Module) -> str:
    """Return in a few words how much of the model's last step was replayed, such as "the whole step"."""
    if not UNET.is_on(unet):
        return "off" if known.family_of(edits.stock_class(unet), "unets") else "none, because it is not a known UNet"
    return str(last_step(unet) or "no step has run yet")


def _forward_of(stock: type[nn.Module], family: known.Family, is_whole: bool) -> Callable[..., Any]:
    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: object, **kwargs: object) -> Any:
        step = None if torch_compat.is_compiling() else steps.thread.step
        patched = self.__dict__.get(edits.STATE)  # an extension may still hold this method after `remove`
        if step is None or patched is None or not step.blocks_may_replay:
            return stock.forward(self, *args, **kwargs)
        if not (region := patched.replay_region):
            region = patched.replay_region = Region(family, is_whole)
        step.total_blocks += not is_whole
        return region.run(self, functools.partial(stock.forward, self), args, kwargs, step)

    return forward


class _Block(edits.Subclass):
    """The rule for a block. The block may already have another rule's subclass, so this subclass goes on top."""

    def make(self, module: nn.Module) -> None:
        cls = type(module)
        if self.name not in vars(cls).get(edits.LAYERS, ()) and (
            edits.STOCK in vars(cls) or not hasattr(cls, edits.STOCK)
        ):
            module.__class__ = self.of(cls)

    def parts(self, stock: type) -> tuple[tuple[type, ...], dict[str, Any]]:
        family: Any = known.family_of(getattr(stock, edits.STOCK, stock), "unet_blocks")
        return (stock,), {"forward": _forward_of(stock, family, is_whole=False)}


class _UNet(edits.Subclass):
    def parts(self, stock: Any) -> tuple[tuple[type, ...], dict[str, Any]]:
        def call(self: nn.Module, *args: object, **kwargs: object) -> Any:
            """Run one step.

            A step includes the hooks, and a forward that an extension has put on the model, as ControlNet does.
            """
            patched = self.__dict__.get(edits.STATE)
            if torch_compat.is_compiling() or patched is None or torch_compat.is_compiled(self):
                return stock.__call__(self, *args, **kwargs)
            if not (state := patched.replay_steps):
                state = patched.replay_steps = Steps()
            step = functools.partial(stock.__call__, self, *args, **kwargs)
            return state.run(step, (*args, *kwargs.values()), is_auto=patched.options.replay is None)

        def move(self: nn.Module, *args: object, **kwargs: object) -> Any:
            """Free the graphs when the model leaves the card, since whoever moves it wants the memory."""
            was_on_a_card = _is_on_a_card(self)
            moved = getattr(stock, torch_compat.MOVE)(self, *args, **kwargs)
            if was_on_a_card and not _is_on_a_card(self):
                graphs.release()
            return moved

        family: Any = known.family_of(stock, "unets")
        forward = _forward_of(stock, family, is_whole=True)
        return (stock,), {"__call__": call, "forward": forward, torch_compat.MOVE: move}


def _is_on_a_card(model: nn.Module) -> bool:
    return any(x.is_cuda for layer in model.modules() for x in torch_compat.own_tensors(layer))


def _applies(pattern: str, module: nn.Module, options: edits.Options) -> bool:
    is_wanted = options.replay is not False and options.kernels and not options.on_cpu
    return is_wanted and bool(known.family_of(edits.stock_class(module), pattern))


UNET = _UNet("replayed UNet", applies=functools.partial(_applies, "unets"))
BLOCK = _Block("replayed block", applies=functools.partial(_applies, "unet_blocks"))
