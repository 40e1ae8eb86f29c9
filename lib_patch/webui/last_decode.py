"""How the last picture was decoded. The runner knows that only if the picture came to it."""

from pathlib import PurePath
from typing import Any

from modules import shared

from .. import runner


class LastDecode:
    def __init__(self) -> None:
        self._is_on = self._is_under_way = False
        self._without_runner: dict[str, Any] | None = None

    def begin(self, vae: Any, is_on: bool) -> None:
        """Until this picture is decoded, the one before is the last."""
        self._without_runner, self._is_on, self._is_under_way = self._read(vae, False), is_on, True
        if (decoder := getattr(vae, "decoder", None)) is not None:
            runner.state_of(decoder).last_run = None

    def end(self, vae: Any) -> None:
        """While other extensions' changes to the decoder are still in place."""
        decoder, self._is_under_way = getattr(vae, "decoder", None), False
        if not self._is_on:
            self._without_runner = {"why_not": "FastNorm was off for the VAE"}
        elif decoder is None or runner.last_run(decoder):
            self._without_runner = None
        elif (forward := vars(decoder).get("forward")) and getattr(forward, "__self__", None) is not decoder:
            why_not = "an extension ran the decoder's layers itself"
            self._without_runner = {"why_not": why_not, "lost": "both", "by": runner.file_of(forward)}
        else:
            self._without_runner = {"why_not": "the WebUI used another decoder, such as TAESD"}

    def report(self, vae: Any) -> dict[str, Any] | None:
        found = self._read(vae, bool(shared.state.job))
        return found | {"by": _extension(found["by"])} if found and "by" in found else found

    def _read(self, vae: Any, is_busy: bool) -> dict[str, Any] | None:
        decoder = getattr(vae, "decoder", None)
        if decoder is not None and (run := runner.last_run(decoder)):
            return run.as_dict()
        if self._is_under_way and not is_busy:
            return {"why_not": "the picture failed, or was stopped, before FastNorm could decode it"}
        return self._without_runner


def _extension(file: str | None) -> str:
    """Its folder's name. Code from elsewhere goes by its file's, as a path is the user's own business."""
    parts = PurePath(file or "unknown code").parts
    folders = [parts[i + 1] for i, part in enumerate(parts[:-1]) if part in ("extensions", "extensions-builtin")]
    return folders[-1] if folders else parts[-1]
