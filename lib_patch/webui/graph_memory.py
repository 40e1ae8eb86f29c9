"""Make replay's graphs good neighbours of the WebUI: they give way when it wants memory, and it does not break them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from modules import shared

from ..runtime.cuda import graphs
from ..runtime.undo import UndoLog
from .hosts import Host
from .hosts.places import locate


def install(host: Host, log: UndoLog) -> None:
    for owner, name in locate(["modules.devices:torch_gc"]):
        log.wrap(owner, name, _collect)
    if hasattr(type(shared.state), "do_set_current_image"):
        log.wrap(type(shared.state), "do_set_current_image", _between_captures)
    for manager, name in host.unloaders():
        log.wrap(manager, name, functools.partial(_make_room, manager))


def _collect(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The WebUI empties torch's cache between the stages of a picture, and does not say what the next one needs."""
    graphs.trim()
    return _between_captures(original, *args, **kwargs)


def _between_captures(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A live preview runs in another thread, from which a wait for the card or an emptied cache breaks a capture."""
    with graphs.QUIET:
        return original(*args, **kwargs)


def _make_room(
    manager: Any, original: Callable[..., Any], memory_required: float, device: torch.device, *args: Any, **kwargs: Any
) -> Any:
    """The forks count a pool's memory as free. Graphs must go before any of their models does."""
    held = graphs.held(device)
    if held and (kwargs.get("free_all") or memory_required > manager.get_free_memory(device) - held):
        graphs.release(device)
    return original(memory_required, device, *args, **kwargs)
