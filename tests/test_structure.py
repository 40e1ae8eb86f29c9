"""The rules of the package's structure, with one test for each. A failure lists the files that break the rule."""

import ast
import functools
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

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


@functools.cache
def source_of(file):
    return (ROOT / file).read_text(encoding="utf-8")


@functools.cache
def imports(file):
    """Return the dotted path, as a list, of all that the file imports, also inside its functions."""
    paths = []
    for node in ast.walk(ast.parse(source_of(file))):
        if isinstance(node, ast.Import):
            paths += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
            paths += [[*source.split("."), alias.name] for alias in node.names]
    return paths


def layer_of(file):
    return file.parts[1].removesuffix(".py")


def test_layers_import_only_from_those_beneath_them():
    upwards = [
        (file, path)
        for file in FILES
        if not layer_of(file).startswith("__") and file.name != "peer.py"  # a program, which uses the public names
        for path in imports(file)
        if path[0] == "lib_patch" and LAYERS.index(path[1]) > LAYERS.index(layer_of(file))
    ]
    assert not upwards


def test_no_files_import_each_other_in_a_circle():
    modules = {".".join(file.with_suffix("").parts).removesuffix(".__init__"): file for file in FILES}

    def file_at(path):
        """The path's last name is a module, or else a name inside the module before it."""
        return modules.get(".".join(path)) or modules.get(".".join(path[:-1]))

    graph = {file: set(map(file_at, imports(file))) - {None, file} for file in FILES}
    graphlib.TopologicalSorter(graph).prepare()  # raises a CycleError that lists the circle


def test_only_a_hosts_own_package_imports_the_host():
    """ldm and sgm are used only if the host has imported them."""
    allowed = {"modules": "webui", "comfy": "comfy", "server": "comfy", "ldm": None, "sgm": None}
    uses = [(file, path[0]) for file in FILES for path in imports(file) if path[0] in allowed]
    assert not [(file, package) for file, package in uses if layer_of(file) != allowed[package]]


def test_a_subprocess_is_the_only_way_up():
    """Code in a string escapes the rule on layers. The self-check's process tries the patches, so it starts above."""
    sources = {file: source_of(file) for file in FILES if file.name != "peer.py"}  # a program
    found = {
        (file.name, *words)
        for file, text in sources.items()
        for words in re.findall(r"from (lib_patch\S*) import (\w+)", text)
    }
    assert found == {("self_check.py", "lib_patch.self_checks.on_card", "main")}
    assert callable(importlib.import_module("lib_patch.self_checks.on_card").main)


def test_no_digest_stands_outside_the_families():
    holders = [file.parent.name for file in FILES if re.search(r"\b[0-9a-f]{16}\b", source_of(file))]
    assert set(holders) == {"families"}


def test_lib_patch_is_the_only_package_at_the_top():
    """A WebUI puts the extension's folder first on Python's path, where a package would hide others of its name."""
    assert [file.parent.name for file in ROOT.glob("*/__init__.py")] == ["lib_patch"]


def test_the_package_imports_no_test_benchmark_or_tool():
    folders = ("tests", "support", "benchmarks", "tools")
    assert not [(file, path) for file in FILES for path in imports(file) if path[0] in folders]


def test_private_torch_names_stay_in_one_file():
    private = {name for owner in (torch, torch.Tensor, nn.Module()) for name in dir(owner) if re.match("_[^_]", name)}
    files = [file for file in FILES if file.name != "torch_compat.py"]
    attributes = [
        (file, node.attr)
        for file in files
        for node in ast.walk(ast.parse(source_of(file)))
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert not attributes
    from_torch = [(file, path) for file in files for path in imports(file) if path[0] == "torch"]
    assert not [(file, path) for file, path in from_torch if any(part[0] == "_" for part in path)]


def test_every_cuda_source_is_in_the_registry():
    assert {file.stem for file in ROOT.glob("lib_patch/**/*.cu")} == set(OPERATIONS)


HOSTS = "a1111|forge(?!t)|\\bneo\\b|comfy|diffusers|ldm|sgm|spandrel|sdnext"


def without_prose(file):
    tree = ast.parse(source_of(file))
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def test_no_rule_names_a_host():
    """A comment may, to give a reason."""
    files = [file for file in FILES if {"rules", "known", "record", "runner", "replay"} & set(file.parts)]
    assert not [(file, name) for file in files for name in re.findall(HOSTS, without_prose(file), re.I)]


INSIDE = "state registry pickles known filters edits intercept layout_guard layer_calls rules families replay"


def test_imports_inside_patching_go_down():
    order = [*INSIDE.split(), "report", "walk", "builders", "migrations", "__init__"]
    upwards = [
        (file, path)
        for file in FILES
        if layer_of(file) == "patching"
        for path in imports(file)
        if path[:2] == ["lib_patch", "patching"] and order.index(path[2]) > order.index(Path(file.parts[2]).stem)
    ]
    assert not upwards


def test_the_migrations_are_not_loaded_until_they_are_needed():
    code = "import lib_patch, sys; assert not {'lib_patch.patching.migrations', 'lib_patch.cpu'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
