"""Build the C++ that stands in for a card."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path


def need(condition, what):
    """CI sets the variable, so that none of these tests can be skipped there unnoticed."""
    if not condition:
        import pytest  # a WebUI on the simulated GPU has none

        (pytest.fail if os.environ.get("FASTNORM_REQUIRE_EMULATOR") else pytest.skip)(f"needs {what}")


def build(source, *flags):
    """In a folder that conftest.py names, where other workers and the tests' subprocesses find it too."""
    folder = Path(os.environ.get("TEST_BUILDS") or Path(__file__).parents[2] / "build/native")
    library = folder / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()}.so"
    if not library.exists():
        need(shutil.which("g++"), "g++")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, "draft.so")
            command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", *flags, "-o", draft]
            subprocess.run(command, input=source.encode(), check=True)
            draft.replace(library)
    return library
