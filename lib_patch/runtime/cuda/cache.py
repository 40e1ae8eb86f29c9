"""Keep compiled kernels and self-check verdicts on disk. install.py runs this file alone, so it imports nothing of
ours.

A file holds its own checksum, and appears by a rename. So there is no lock, and a damaged file counts as missing.
"""

import contextlib
import hashlib
import os
import sys
import uuid
from pathlib import Path


def folder() -> Path:
    if chosen := os.environ.get("FASTNORM_CACHE_DIR"):
        return Path(chosen)
    system = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(system or os.path.expanduser("~/.cache"), "fastnorm")


def name(kind: str, *key: object) -> str:
    return f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.{kind}"


def source_digest() -> str:
    """Return a hash of the kernels, the code that launches them, and all other code that the self-check tries."""
    packages = ("runtime", "ops", "record", "runner", "adapters", "patching", "self_checks")
    files = (file for package in packages for file in (Path(__file__).parents[2] / package).rglob("*"))
    sources = sorted(file for file in files if file.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def read(name: str) -> bytes | None:
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:32], stored[32:]
    return content if hashlib.sha256(content).digest() == checksum else None


def keeps(name: str) -> bool:
    """Write a marker, and return whether it can be read back."""
    write(name, token := uuid.uuid4().bytes)
    return read(name) == token


def write(name: str, content: bytes) -> None:
    """Store a file. This does nothing if the folder is read-only, or another process has the file open on Windows."""
    draft = folder() / f"{uuid.uuid4().hex}.tmp"  # tempfile retries for hours in a read-only folder on Windows
    with contextlib.suppress(OSError):
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(draft.with_name(name))
        finally:
            draft.unlink(missing_ok=True)
