"""Compare each digest with real source: installed packages, SD_WEBUI_DIR, and the folders in FASTNORM_SOURCES.

FASTNORM_SOURCES holds a folder for each further WebUI, and one from `pip install --target` for each diffusers.
"""

import ast
import functools
import os
from importlib import metadata
from pathlib import Path

import pytest

from lib_patch.patching import known
from lib_patch.patching.known import TABLE, digests

MARKS = {  # a file that tells a host, in the order in which to ask
    "Neo": "backend/nn/qwen.py",
    "Forge": "backend/nn/unet.py",
    "reForge": "ldm_patched/float.py",
    "ComfyUI": "comfyui_version.py",
    "ControlNet": "scripts/controlnet.py",
    "FreeU": "lib_free_u/unet.py",
    "A1111": "modules/sd_hijack_unet.py",
}
PLACES = [
    pytest.param(digest, entry.name, *place, id=f"{place[0]} {place[1]} {entry.name}")
    for entries in TABLE.values()
    for digest, entry in entries.items()
    for place in entry.places
]


@functools.cache
def sources():
    """A source is given as its host, its version if the host is diffusers, and the folder of its modules."""
    folders = [Path(metadata.distribution(name).locate_file("")) for name in ("stable-diffusion-sdkit", "diffusers")]
    folders += [Path(host) for name in ("SD_WEBUI_DIR", "COMFYUI_DIR") if (host := os.environ.get(name))]
    folders += Path(more).iterdir() if (more := os.environ.get("FASTNORM_SOURCES")) else []
    folders += [path for folder in folders for path in folder.glob("extensions/*")]
    found = set()
    for folder in folders:
        if host := next((host for host, mark in MARKS.items() if (folder / mark).exists()), None):
            found |= {(host, None, folder / inner) for inner in ("", "extensions-builtin", "extensions-builtin/Lora")}
        for root in (folder, *folder.glob("repositories/*")) if host in (None, "A1111") else ():
            found |= {(name, None, root) for name in ("ldm", "sgm") if (root / name).is_dir()}
        found |= {("diffusers", minor(info.name[10:]), folder) for info in folder.glob("diffusers-*.dist-info")}
    return found


def minor(version):
    return tuple(map(int, version.split(".")[:2]))


def is_among(version, versions):
    if version is None:
        return versions != "later"  # than the Neo or the ComfyUI that can be fetched
    first, last = map(minor, versions.split("-"))
    return first <= version <= last


@functools.cache
def functions_in(file):
    """A function is given as its digest and the names that lead to it."""

    def inside(node, path):
        for child in ast.iter_child_nodes(node):
            is_function = isinstance(child, ast.FunctionDef | ast.Lambda)
            names = (
                f"{path}.{getattr(child, 'name', '<lambda>')}"
                if is_function or isinstance(child, ast.ClassDef)
                else path
            )
            yield from [(digests.digest_of(child), names)] if is_function else ()
            yield from inside(child, names)

    return list(inside(ast.parse(file.read_text(encoding="utf-8")), ""))


@pytest.mark.parametrize(("digest", "name", "host", "versions", "module"), PLACES)
def test_a_digest(digest, name, host, versions, module):
    folders = [folder for found, version, folder in sources() if found == host and is_among(version, versions)]
    if not folders:
        assert not (os.environ.get("FASTNORM_SOURCES") and host in ("ldm", "diffusers")), "no source has this version"
        pytest.skip(f"needs {host}'s source")
    files = [file for folder in folders if (file := folder / f"{module.replace('.', '/')}.py").exists()]
    assert files
    for file in files:
        assert digest in [found for found, path in functions_in(file) if path.endswith(f".{name}")], file


def test_the_digest_of_source_is_that_of_the_running_function():
    assert (known.digest(minor), ".minor") in functions_in(Path(__file__))


def test_two_lambdas_on_a_line_are_never_known():
    twins = (lambda: 1), (lambda: 2)
    alone = (lambda: 1,)
    assert [known.digest(function) is None for function in (*twins, *alone)] == [True, True, False]
