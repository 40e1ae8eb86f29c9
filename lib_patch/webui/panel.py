"""The routes behind the panel in Settings, for `javascript/fastnorm.js` alone."""

import threading
from typing import Any

from fastapi import APIRouter, HTTPException
from modules import devices

from .. import diagnosis
from . import advice, status
from .hosts import host
from .measurement import SIZES, Measurement

router = APIRouter(prefix="/fastnorm/panel", include_in_schema=False)
_lock = threading.Lock()
_latest: Measurement | None = None


@router.get("/state", response_model=None)
def state() -> dict[str, Any]:
    """With no status during a measurement: that keeps switching the model, and reading it would disturb the timing."""
    report = None if _latest and _latest.is_running() else status.report()
    return {
        "status": report,
        "advice": report and [item._asdict() for item in advice.on(report)],
        "sizes": SIZES,
        "usual_size": 256 if devices.device.type == "cpu" else 512,
        "measurement": _latest and _latest.report(),
    }


@router.get("/report", response_model=None)
def bug_report() -> str:
    """`doctor`'s, and the status without the model's name, which is the user's own business."""
    facts = [(f"  {key}", str(value)) for key, value in status.report().items() if key != "model"]
    return "\n".join(diagnosis.lines([("WebUI", host.name), *facts]))


@router.put("/measurement", response_model=None)  # not POST, which a page of any other site could send
def start(size: int) -> None:
    global _latest
    if size not in SIZES:
        raise HTTPException(422, f"size must be one of {SIZES}")
    with _lock:
        if _latest is None or _latest.is_over():
            _latest = Measurement(size)


@router.delete("/measurement", response_model=None)
def stop() -> None:
    if _latest:
        _latest.stop()
