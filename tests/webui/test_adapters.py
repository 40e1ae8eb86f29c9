"""Each WebUI has one adapter, in one file, and the code around the adapters does not know which one it has."""

import ast
import importlib
import inspect
import re
import sys
from types import SimpleNamespace

import pytest

from support import ROOT

WEBUI = ROOT / "lib_patch/webui"
FORGE = {"modules_forge": None, "backend.operations": None}


@pytest.fixture
def hosts(host):
    return importlib.import_module("lib_patch.webui.hosts")


def test_each_adapter_has_its_own_file_and_inherits_from_no_other(hosts):
    modules = [importlib.import_module(f"{hosts.__name__}.{file.stem}") for file in WEBUI.glob("hosts/[!_]*.py")]
    classes = {cls for module in modules for _, cls in inspect.getmembers(module, inspect.isclass)}
    assert {cls for cls in classes if issubclass(cls, hosts.Host) and hasattr(cls, "name")} == set(hosts.ADAPTERS)
    for adapter in hosts.ADAPTERS:
        assert adapter.__module__ == f"{hosts.__name__}.{adapter.__name__.lower()}"
        assert set(adapter.__mro__) & set(hosts.ADAPTERS) == {adapter}
        assert {name for name in dir(adapter) if not name.startswith("_")} <= {"name", *dir(hosts.Host)}


def test_nothing_outside_asks_which_host_it_has(hosts):
    names = {name for adapter in hosts.ADAPTERS for name in (adapter.__name__, adapter.__name__.lower())} | {"ADAPTERS"}
    files = [file for file in WEBUI.rglob("*.py") if file.parent.name != "hosts"]
    assert files
    for file in files:
        tree = ast.parse(file.read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            words = [getattr(node, field, None) for field in ("id", "attr", "name", "module")]
            assert not names & {part for word in words if word for part in word.split(".")}, file
            if isinstance(node, ast.Compare | ast.Call):
                asks = r"(type|isinstance)\([\w.]*host\b[,)]" + r"|host\.name" * isinstance(node, ast.Compare)
                assert not re.search(asks, ast.unparse(node)), file


def test_the_session_has_no_method_of_an_adapters_name(hosts):
    session = importlib.import_module("lib_patch.webui.session").Session()
    assert not {name for name in dir(session) if not name.startswith("_")} & set(dir(hosts.Host))


@pytest.mark.parametrize(
    ("modules", "name"),
    [
        ({}, "A1111 or compatible"),
        ({"backend.operations": None, "ldm_patched.modules.ops": None}, "A1111 or compatible"),
        ({"modules_forge": None}, "A1111 or compatible"),
        (FORGE, "Forge"),
        (FORGE | {"modules_forge.forge_version": SimpleNamespace(version="neo")}, "Forge Neo"),
        (FORGE | {"backend.memory_management": SimpleNamespace(args=SimpleNamespace(force_fp32=False))}, "Forge Neo"),
        ({"modules_forge": None, "ldm_patched.modules.ops": None}, "reForge"),
        ({"modules.scripts_manager": None}, "SD.Next"),
    ],
)
def test_detection(hosts, monkeypatch, modules, name):
    log = sys.modules["lib_patch.runtime.notices"].LOG
    monkeypatch.setattr(log, "parent", log.parent)  # SD.Next's adapter changes it
    for module, stand_in in modules.items():
        monkeypatch.setitem(sys.modules, module, stand_in)
    assert hosts.detect().name == name
