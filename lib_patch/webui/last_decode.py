"""Remember how the last picture was decoded, for the status route and the panel.

The runner knows only the decoder's last call, which may since have been a measurement's or an extension's. So the facts
are copied when a batch ends.
"""

import dataclasses
from pathlib import PurePath

from torch import nn

from .. import runner
from . import jobs
from .hosts.places import module_at


class LastDecode:
    def __init__(self) -> None:
        self.is_on = False
        """Whether FastNorm is on for the VAE in the request that is under way."""
        self._facts: dict[str, object] | None = None
        self._under_way: runner.State | None = None

    def begin(self, vae: nn.Module | None) -> None:
        """Note the start of a batch. Until this batch is decoded, the report describes the batch before."""
        self._note_a_failure()
        decoder = module_at(vae, "decoder")
        self._under_way = None if decoder is None else runner.state_of(decoder)
        if self._under_way:
            self._under_way.last_run = None

    def end(self, vae: nn.Module | None) -> None:
        """Note the end of a batch, while other extensions' changes to the decoder are still in place."""
        decoder, self._under_way = module_at(vae, "decoder"), None
        if not self.is_on:
            self._facts = {"why_not": "FastNorm was off for the VAE"}
        else:
            self._facts = None if decoder is None else _facts(runner.last_run(decoder) or _without_runner(decoder))

    def report(self) -> dict[str, object] | None:
        """Return the status route's `last_decode`."""
        if jobs.current() is None:
            self._note_a_failure()
        return self._facts

    def _note_a_failure(self) -> None:
        """Report a batch that was left unfinished as failed. The host has no callback for a batch that raises."""
        if state := self._under_way:
            why_not = (state.last_run and state.last_run.why_not) or ""
            why_not = why_not if "failed" in why_not else "the picture failed, or was stopped, before it was decoded"
            self._facts, self._under_way = {"why_not": why_not, "failed": True}, None


def _without_runner(decoder: nn.Module) -> runner.Run:
    if (forward := vars(decoder).get("forward")) and getattr(forward, "__self__", None) is not decoder:
        why_not = "an extension ran the decoder's layers itself"
        return runner.Run(why_not=why_not, lost="both", by=runner.file_of(forward))
    return runner.Run(why_not="the WebUI used another decoder, such as TAESD")


def _facts(run: runner.Run) -> dict[str, object]:
    facts = dataclasses.replace(run, by=_extension(run.by)).as_dict()
    return facts | {"stopped": True} if run.stopped else facts


def _extension(file: str | None) -> str:
    """Return the name of the extension's folder, or else of the file, as a path is the user's own business."""
    parts = PurePath(file or "unknown code").parts
    folders = [parts[i + 1] for i, part in enumerate(parts[:-1]) if part in ("extensions", "extensions-builtin")]
    return folders[-1] if folders else parts[-1]
