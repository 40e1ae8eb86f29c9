"""ComfyUI's progress bar and its Interrupt."""

from collections.abc import Callable

from comfy import model_management, utils

_STEPS = 100


def bar() -> Callable[[float], None]:
    shown = utils.ProgressBar(_STEPS)

    def progress(done: float) -> None:
        model_management.throw_exception_if_processing_interrupted()
        if int(done * _STEPS) != shown.current:
            shown.update_absolute(int(done * _STEPS))

    return progress
