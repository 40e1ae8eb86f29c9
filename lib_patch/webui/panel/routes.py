"""Serve the routes behind the panel in Settings, which are for `javascript/fastnorm.js` alone."""

import threading
from typing import Any

from fastapi import APIRouter, HTTPException
from modules import devices

from ...runtime import notices
from .. import status
from ..session import Session
from . import advice, manual, report
from .measurement import SIZES, Measurement


class Panel:
    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, threading.Lock()
        self._latest: Measurement | None = None
        self.router = APIRouter(prefix="/fastnorm/panel", include_in_schema=False)
        for method, path, endpoint in (
            ("GET", "/state", self.state),
            ("GET", "/report", self.bug_report),
            ("GET", "/manual/{name:path}", manual.page),
            ("PUT", "/measurement", self.start),  # not POST, which a page of any other site could send
            ("PUT", "/recommendation", self.apply),
            ("DELETE", "/measurement", self.stop),
        ):
            self.router.add_api_route(path, endpoint, methods=[method], response_model=None)

    def state(self) -> dict[str, Any]:
        latest = self._latest
        return self._overview() | {
            "sizes": SIZES,
            "usual_size": 256 if devices.device.type == "cpu" else 512,
            "measurement": latest and latest.report(),
        }

    def bug_report(self) -> str:
        latest = self._latest
        return report.markdown(self._session.host, self._overview()["status"], latest.report() if latest else None)

    def start(self, size: int) -> None:
        if size not in SIZES:
            raise HTTPException(422, f"size must be one of {SIZES}")
        with self._lock:
            if self._latest is None or self._latest.is_over():
                self._latest = Measurement(self._session, size)

    def apply(self) -> dict[str, Any]:
        """Store the recommendation, and return only the changed values, as other controls may hold unsaved edits."""
        if self._latest is None:
            raise HTTPException(409, "there is no measurement")
        if self._session.host.settings_are_frozen():
            raise HTTPException(403, "this WebUI's settings are frozen")
        try:
            changed = self._latest.apply()
        except notices.Explained as error:
            raise HTTPException(409, str(error)) from error
        self._session.sync_if_idle()
        return changed

    def _overview(self) -> dict[str, Any]:
        """Return the upper half of the panel.

        A measurement keeps switching the model, so while one runs this is the state from before the measurement.
        """
        latest = self._latest
        if latest and latest.is_running():
            return latest.overview_before
        return advice.overview(status.report(self._session), self._session)

    def stop(self) -> None:
        if self._latest:
            self._latest.stop()
