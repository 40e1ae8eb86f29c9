"""Log one-line messages for the user once each, and keep them for the status report."""

import logging
import sys

LOG = logging.getLogger("fastnorm")
_standing: dict[str, str] = {}


class Explained(RuntimeError):
    """An error whose first line is fit for the user as it stands."""


def post(topic: str, message: str | None) -> None:
    """Set what there is to say on `topic`, logging it if it is news. None withdraws it."""
    if message is None:
        _standing.pop(topic, None)
    elif _standing.get(topic) != message:
        _standing[topic] = message
        LOG.warning("FastNorm: %s", message)


def say(message: str) -> None:
    """Print a line about what is happening now, which needs no remedy."""
    print(f"FastNorm: {message}", file=sys.stderr, flush=True)


def standing() -> dict[str, str]:
    """Return the messages in force, by topic."""
    return dict(_standing)


def one_line(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, Explained) else f"{type(error).__name__}: {first_line}"
