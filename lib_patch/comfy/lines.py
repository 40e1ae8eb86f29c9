"""Keep the line of text on each FastNorm node, which says how the node's last run went.

The server keeps the lines of each workflow, and web/fastnorm.js fetches the lines of the workflow in sight. So a line
survives a reload of the page, and never lands on a node of another tab that has the same number.
"""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiohttp import web
from comfy import model_management
from server import PromptServer

from ..runtime import notices

_KEPT_WORKFLOWS = 100


class _Workflow(NamedTuple):
    prompt: dict[str, Any]
    """The nodes of the workflow's latest run, by their ids."""
    lines: dict[str, str]


_workflows: dict[str, _Workflow] = {}
_lock = threading.Lock()  # the server's thread and the worker's both write


@dataclass(frozen=True)
class Line:
    """The place for one node's line. Calling it shows a text there and in the console."""

    title: str
    node: str | None = None
    """The node's id, or None for work that the switch has taken from a stock node."""

    def __call__(self, text: str) -> None:
        if text:
            logging.info("%s: %s", self.title, text)
        if self.node is not None:
            running = PromptServer.instance.prompt_queue.currently_running.copy().values()
            with _lock:
                for _, _, _, extra_data, *_ in running:
                    if workflow := _workflows.get(_id_in(extra_data)):
                        workflow.lines[str(self.node)] = text
            PromptServer.instance.send_sync("fastnorm.lines", {})

    @contextlib.contextmanager
    def noting_errors(self, subject: str) -> Iterator[None]:
        """Show that the work inside was stopped or failed, so that the line of the run before does not stand."""
        try:
            yield
        except model_management.InterruptProcessingException:
            self(f"{subject}: stopped")
            raise
        except Exception as error:
            self(f"{subject}: failed ({notices.one_line(error)})")
            raise


def start() -> None:
    PromptServer.instance.add_on_prompt_handler(_on_prompt)
    PromptServer.instance.routes.get("/fastnorm/lines")(_answer)


def _id_in(extra_data: dict[str, Any]) -> str:
    """Return the id that the page gave the workflow. A prompt from an API client has none."""
    match extra_data:
        case {"extra_pnginfo": {"workflow": {"id": str(name)}}}:
            return name
    return ""


def _on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """Drop the lines of nodes that are not in this run, such as bypassed ones."""
    name, prompt = _id_in(request.get("extra_data") or {}), request.get("prompt") or {}
    with _lock:
        # A workflow that was saved under a new name has a new id, but ComfyUI answers its run from the cache.
        twins = (workflow for workflow in reversed(_workflows.values()) if workflow.prompt == prompt)
        before = _workflows.pop(name, None) or next(twins, _Workflow({}, {}))
        _workflows[name] = _Workflow(prompt, {node: text for node, text in before.lines.items() if node in prompt})
        if len(_workflows) > _KEPT_WORKFLOWS:
            del _workflows[next(iter(_workflows))]
    return request


async def _answer(request: web.Request) -> web.Response:
    with _lock:
        workflow = _workflows.get(request.query.get("workflow", ""))
        return web.json_response(workflow.lines if workflow else {})
