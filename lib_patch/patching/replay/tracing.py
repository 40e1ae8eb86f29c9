"""Note every Python function that runs during one call. A replay skips them all, so each must be known code."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ...runtime.cuda import graphs
from .. import known
from ..known import digests

_LIBRARIES = {"torch", "einops", "numpy", "xformers", "lib_patch", *sys.stdlib_module_names}
_STATEFUL = re.compile(r"(random|os|logging|torch\.(random|jit|_dynamo|_inductor|cuda\.(random|memory|streams)))\b")
"""These parts of the libraries draw random numbers, ask the system, switch streams or run compiled code."""


class Trace:
    """The code that has run inside `running`, which follows calls through Python's profiler hook."""

    def __init__(self) -> None:
        self.scopes: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        """This maps the id of each piece of code that has run to that code and its global names."""
        self.unknown: str | None = None
        """This names the first unknown function, at which the trace ends."""
        self._inner: set[int] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with graphs.without_collector():
            try:
                sys.setprofile(self._note)
                yield
            finally:
                sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and id(code := frame.f_code) not in self.scopes:
            module = frame.f_globals.get("__name__") or ""
            self.scopes[id(code)] = code, frame.f_globals
            if id(code) in self._inner or _is_known(code, module):
                self._inner.update(map(id, filter(inspect.iscode, code.co_consts)))
            else:
                self.unknown = f"{code.co_name} in {module}"
                sys.setprofile(None)


def is_library(module: str) -> bool:
    """Return whether the module comes with Python, torch or FastNorm, whose own global state is not guarded."""
    return module.partition(".")[0] in _LIBRARIES or module.startswith("namedtuple_")


def _is_known(code: CodeType, module: str) -> bool:
    if is_library(module):
        return not _STATEFUL.match(module)
    if _is_listed(f"{module}:{code.co_name}"):
        return True
    digest = digests.of_code(code, code.co_filename)
    return any(digest in functions for role, functions in known.TABLE.items() if role != "neighbour")


@functools.lru_cache(1024)
def _is_listed(name: str) -> bool:
    return any(re.fullmatch(family.replayable, name) for family in known.table.FAMILIES)
