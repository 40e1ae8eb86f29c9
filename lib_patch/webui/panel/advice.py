"""What a user should know about their set-up, each with what to do about it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from modules import devices

from ...patching import report
from ...runtime import notices
from ...runtime.cuda import cards
from .. import fp16_sums
from ..hosts import A1111, half_mode
from ..session import BACKEND, UPDATE

_REPORT_IT = "Press “Copy report”, and send the text with a bug report."
_REMEDIES = {fp16_sums.TOPIC: "Turn that setting off.", BACKEND: "Set Backend to auto.", UPDATE: ""}
_REMEDIES[report.TOPIC] = f"The picture is the same, but it comes later than it could. {_REPORT_IT}"


class Advice(NamedTuple):
    text: str
    remedy: str


def on(status: dict[str, Any], host: A1111) -> list[Advice]:
    """`status` is the status route's report."""
    return [*_on_kernels(status), *_on_precision(status, host), *_on_the_card(), *_on_notices(status)]


def _on_kernels(status: dict[str, Any]) -> Iterator[Advice]:
    if status["pending"]:
        yield Advice("A setting was changed while the WebUI was busy.", "It applies from the next generation.")
    if status["backend"] == "torch":
        if devices.device.type == "cpu":
            remedy = "Install or repair Numba in the WebUI's Python, then restart."
        elif cards.nvidia(devices.device):
            remedy = "Update the card's driver, then restart. If that does not help, send a bug report."
        else:
            remedy = "Measure below, and turn FastNorm off if it is slower."
        yield Advice(f"torch's own group norm is running, as {status['fallback']}.", remedy)
    if status["backend"] == "naive":
        yield Advice("The naive backend is slower than no FastNorm at all.", "Set Backend to auto.")
    if (
        status["enabled"]
        and status["dtypes"]["unet"]
        and not status["norms"]["unet"]
        and not (status["fallback"] or status["pending"])
    ):
        text = "This model's denoiser has no group norms that FastNorm can swap. Flux and SD3 have none."
        yield Advice(text, "Nothing is wrong, but only the VAE can gain.")


def _on_precision(status: dict[str, Any], host: A1111) -> Iterator[Advice]:
    if (status["dtypes"]["unet"] or "").startswith("float8"):
        yield Advice(
            "FP8 weights are converted at every step, which takes time that FastNorm cannot save.",
            "If the model fits in memory without FP8, turn it off.",
        )
    on_cpu = devices.device.type == "cpu"
    if (flag := host.full_precision_flag()) and (not on_cpu or half_mode.cpu_has_half_operations()):
        cost = "" if on_cpu else " and is slower on most cards"
        yield Advice(
            f"{flag} keeps the model in float32, which takes twice the memory{cost}.",
            f"Unless you need it against black pictures, start the WebUI without {flag}, and turn on Half mode.",
        )


def _on_the_card() -> Iterator[Advice]:
    if (card := cards.nvidia(devices.device)) and card.arch == 75 and not card.has_tensor_cores:
        yield Advice(
            f"The {card.name} has no tensor cores, so it gains less. In half precision, GTX 16 series cards can give "
            "black or green pictures.",
            "Leave Channels-last layout on auto. If you get such pictures, turn Half mode off, and on A1111 add "
            "--upcast-sampling --no-half-vae.",
        )


def _on_notices(status: dict[str, Any]) -> Iterator[Advice]:
    """Those that the advice above has not covered."""
    for topic, message in notices.standing().items():
        if topic == half_mode.TOPIC:
            remedy = "start the WebUI without --force-fp16" if half_mode.flag_is_given() else "turn Half mode off"
            yield Advice(f"FastNorm: {message}", f"No harm is done. To end this message, {remedy}.")
        elif topic != status["fallback"]:
            yield Advice(f"FastNorm: {message}", _REMEDIES.get(topic, _REPORT_IT))
