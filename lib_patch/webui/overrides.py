"""Keep FastNorm's share of a request's `override_settings`, which an X/Y/Z plot and a pasted infotext use too.

The host would write the overrides over the stored settings, and put the old values back after the picture. That undoes
a change made in Settings meanwhile, and a save meanwhile stores the override. So FastNorm keeps its overrides apart.
"""

import contextlib
from typing import Any

from modules import shared

from . import jobs, settings
from .protocols import Request


class Overrides:
    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._job: object | None = None

    def take_from(self, request: Request) -> None:
        """Move FastNorm's overrides out of the request, and hold them until the job ends.

        A script may send one request, or copies of it, many times. The copies share one `override_settings`.
        """
        if (asked := of(request)).keys().isdisjoint(settings.FIELDS):
            return
        request.override_settings, request.fastnorm_overrides = asked, {}
        if not (shared.state.job and request.override_settings_restore_afterwards):
            return
        with contextlib.suppress(settings.Refusal):  # the host only logs an error from here, so `checked_set` raises it
            ours = {field: settings.parse(field, asked[key]) for key, field in settings.FIELDS.items() if key in asked}
            self._values, self._job = self.in_effect() | ours, jobs.current()
            request.fastnorm_overrides = {key: asked.pop(key) for key in settings.FIELDS if key in asked}

    def in_effect(self) -> dict[str, Any]:
        """Return the running job's overrides by field.

        They also reach a picture that an extension makes within the job.
        """
        return self._values if jobs.is_running(self._job) else {}


def of(request: Request) -> dict[str, Any]:
    """Return all the settings that the request overrides, in a new dictionary."""
    return getattr(request, "fastnorm_overrides", {}) | (request.override_settings or {})
