"""Make replay's CUDA graphs give way when the WebUI wants memory, and keep the WebUI from breaking them."""

import functools
from collections.abc import Callable
from types import ModuleType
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


def _collect(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Trim the graphs when the WebUI empties torch's cache, as it does not say what a picture's next stage needs."""
    graphs.trim()
    return _between_captures(original, *args, **kwargs)


def _between_captures(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Call `original` while no graph is being captured.

    A live preview runs in another thread, from which a wait for the card or an emptied cache breaks a capture.
    """
    with graphs.QUIET:
        return original(*args, **kwargs)


def _make_room(
    manager: ModuleType,
    original: Callable[..., Any],
    memory_required: float,
    device: torch.device,
    *args: object,
    **kwargs: object,
) -> Any:
    """Release the graphs before a fork unloads any model. The forks count the memory of the graphs' pool as free."""
    held = graphs.held(device)
    if held and (kwargs.get("free_all") or memory_required > manager.get_free_memory(device) - held):
        graphs.release(device)
    return original(memory_required, device, *args, **kwargs)
