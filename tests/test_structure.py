"""The package's layers import only from those beneath them."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from lib_patch.ops.registry import OPERATIONS

ROOT = Path(__file__).parent.parent
LAYERS = [
    "__version__",
    "runtime",
    "ops",
    "record",
    "runner",
    "adapters",
    "patching",
    "self_checks",
    "measure",
    "webui",
    "comfy",
    "cli",
]
FILES = [file.relative_to(ROOT) for file in sorted(ROOT.glob("lib_patch/**/*.py"))]


def imports(file):
    for node in ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
            yield from ([*source.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", [file for file in FILES if not file.parts[1].startswith("__")], ids=str)
def test_imports(file):
    layer = file.parts[1].removesuffix(".py")
    for package, *inside in imports(file):
        assert package not in ("ldm", "sgm"), "these are used only if the host has imported them"
        assert package != "modules" or layer == "webui"
        assert package not in ("comfy", "server") or layer == "comfy"
        assert package != "lib_patch" or file.name == "peer.py" or LAYERS.index(inside[0]) <= LAYERS.index(layer)


def test_a_subprocess_is_the_only_way_up():
    """Code in a string escapes the test above. The self-check's process tries the rules too, so it starts in them."""
    sources = {file: (ROOT / file).read_text(encoding="utf-8") for file in FILES if file.name != "peer.py"}  # a program
    found = {
        (file.name, *words)
        for file, text in sources.items()
        for words in re.findall(r"from (lib_patch\S*) import (\w+)", text)
    }
    assert found == {("self_check.py", "lib_patch.self_checks.on_card", "main")}
    assert callable(importlib.import_module("lib_patch.self_checks.on_card").main)


def test_no_digest_stands_outside_the_families():
    holders = [
        file.parent.name for file in FILES if re.search(r"\b[0-9a-f]{16}\b", (ROOT / file).read_text(encoding="utf-8"))
    ]
    assert set(holders) == {"families"}


def test_scripts_is_not_a_package():
    assert not (ROOT / "scripts/__init__.py").exists(), "it would hide every other extension's scripts"


@pytest.mark.parametrize("file", [file for file in FILES if file.name != "torch_compat.py"], ids=str)
def test_private_torch_names_stay_in_one_file(file):
    private = {name for owner in (torch, torch.Tensor, nn.Module()) for name in dir(owner) if re.match("_[^_]", name)}
    tree = ast.parse((ROOT / file).read_text(encoding="utf-8"))
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"]
    assert not private & {node.attr for node in uses}
    assert not [path for path in imports(file) if path[0] == "torch" and any(part[0] == "_" for part in path)]


def test_every_cuda_source_is_in_the_registry():
    assert {file.stem for file in ROOT.glob("lib_patch/**/*.cu")} == set(OPERATIONS)


HOSTS = "a1111|forge(?!t)|\\bneo\\b|comfy|diffusers|ldm|sgm|spandrel|sdnext"


@pytest.mark.parametrize(
    "file", [file for file in FILES if {"rules", "known", "record", "runner", "replay"} & set(file.parts)], ids=str
)
def test_no_rule_names_a_host(file):
    """A comment may, to give a reason."""
    tree = ast.parse((ROOT / file).read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    assert not re.findall(HOSTS, ast.unparse(tree), re.I)


INSIDE = "state registry pickles known filters edits intercept layout_guard layer_calls rules families replay"


@pytest.mark.parametrize("file", [file for file in FILES if file.parts[1] == "patching"], ids=str)
def test_imports_inside_patching_go_down(file):
    order = [*INSIDE.split(), "report", "walk", "builders", "migrations", "__init__"]
    used = {path[2] for path in imports(file) if path[:2] == ["lib_patch", "patching"]}
    assert all(order.index(name) <= order.index(file.parts[2].removesuffix(".py")) for name in used)


def test_the_migrations_are_not_loaded_until_they_are_needed():
    code = "import lib_patch, sys; assert not {'lib_patch.patching.migrations', 'lib_patch.cpu'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
