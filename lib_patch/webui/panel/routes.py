"""The routes behind the panel in Settings, for `javascript/fastnorm.js` alone."""

import threading
from typing import Any

from fastapi import APIRouter, HTTPException
from modules import devices

from ...measure import diagnosis
from .. import status
from ..session import Session
from . import advice
from .measurement import SIZES, Measurement


class Panel:
    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, threading.Lock()
        self._latest: Measurement | None = None
        self.router = APIRouter(prefix="/fastnorm/panel", include_in_schema=False)
        for method, path, endpoint in (
            ("GET", "/state", self.state),
            ("GET", "/report", self.bug_report),
            ("PUT", "/measurement", self.start),  # not POST, which a page of any other site could send
            ("DELETE", "/measurement", self.stop),
        ):
            self.router.add_api_route(path, endpoint, methods=[method], response_model=None)

    def state(self) -> dict[str, Any]:
        """With no status during a measurement, which keeps switching the model."""
        latest = self._latest
        report = None if latest and latest.is_running() else status.report(self._session)
        return {
            "status": report,
            "advice": report and [item._asdict() for item in advice.on(report, self._session.host)],
            "sizes": SIZES,
            "usual_size": 256 if devices.device.type == "cpu" else 512,
            "measurement": latest and latest.report(),
        }

    def bug_report(self) -> str:
        """`doctor`'s, and the status without the model's name, which is the user's own business."""
        facts = [(f"  {key}", str(value)) for key, value in status.report(self._session).items() if key != "model"]
        return "\n".join(diagnosis.lines([("WebUI", self._session.host.name), *facts]))

    def start(self, size: int) -> None:
        if size not in SIZES:
            raise HTTPException(422, f"size must be one of {SIZES}")
        with self._lock:
            if self._latest is None or self._latest.is_over():
                self._latest = Measurement(self._session, size)

    def stop(self) -> None:
        if self._latest:
            self._latest.stop()
