"""Tell the WebUI's jobs apart. A job is one press of Generate, or one request to the API."""

from modules import shared


def current() -> object | None:
    """Return a value that stands for the running job, or None if the WebUI is idle."""
    return shared.state.time_start if shared.state.job else None


def is_running(job: object | None) -> bool:
    """Return whether the job for which `current` gave that value is still under way."""
    return job is not None and job == current()
