"""The ways in which a recorded run ends early, besides an error of the model's own and running out of memory."""


class RecordError(Exception):
    """The record failed, and the model's own code may well work. The error's cause says what went wrong."""


class NeedsValues(RecordError):
    """Some of the model's code went round the recorder, as it will on every call."""


class NotLocal(Exception):
    """An upscaler has a step that cannot run in strips."""


class CannotWrap(Exception):
    """A model pads its input to a size that suits it, so circular padding would wrap around the wrong edge."""


class GiveUp(Exception):
    """`Options.progress` raises this to stop the work. The model's code then runs to its end on zeros."""
