"""Check the commands' arguments, and report a mistake in one line."""

import argparse
import contextlib
from collections.abc import Iterator

from ..runtime.notices import one_line


class UsageError(Exception):
    """A mistake that the user can mend, shown as one line."""


@contextlib.contextmanager
def blaming(argument: str) -> Iterator[None]:
    """Report a failure to read or write what `argument` names as a usage error."""
    try:
        yield
    except Exception as error:
        raise UsageError(f"{argument}: {one_line(error)}") from error


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
