"""Replay's graphs give way to the WebUI, and its other threads keep out of a capture."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lib_patch.runtime.cuda import graphs
from lib_patch.runtime.undo import UndoLog


@pytest.fixture
def manager(host, monkeypatch):
    """A fork's, with 100 bytes free, of which graphs hold 30."""

    def is_quiet():
        return not ThreadPoolExecutor(1).submit(graphs.QUIET.acquire, blocking=False).result()

    found = SimpleNamespace(free_memory=lambda *_, **__: "unloaded", get_free_memory=lambda _: 100)
    host.shared.state = type("State", (), {"do_set_current_image": lambda _: is_quiet()})()
    host.devices.torch_gc = is_quiet
    monkeypatch.setitem(sys.modules, "modules.devices", host.devices)
    for name in ("release", "trim"):
        monkeypatch.setattr(graphs, name, mock.Mock())
    monkeypatch.setattr(graphs, "held", lambda _: 30)
    fork = SimpleNamespace(unloaders=lambda: [(found, "free_memory")])
    importlib.import_module("lib_patch.webui.graph_memory").install(fork, UndoLog())
    return found


@pytest.mark.parametrize(("needed", "options", "go"), [(70, {}, False), (71, {}, True), (0, {"free_all": True}, True)])
def test_graphs_go_before_a_forks_models(manager, needed, options, go):
    assert (manager.free_memory(needed, torch.device("cuda"), **options), graphs.release.called) == ("unloaded", go)


def test_no_capture_starts_during_a_preview_or_while_the_cache_is_emptied(host, manager):
    assert (host.shared.state.do_set_current_image(), graphs.trim.called) == (True, False)
    assert (host.devices.torch_gc(), graphs.trim.called) == (True, True)
