"""The exception by which any part of replay declines a call, which then runs as usual."""


class Refusal(Exception):
    """A call cannot be replayed. The message gives the reason, in words that can follow "because"."""
