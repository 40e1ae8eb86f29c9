"""What a user should know about their set-up, each with what to do about it.

A remedy must lead to a WebUI that generates, in the order given and through a restart. On a CPU, A1111 needs either
--no-half or half mode at every moment, so a remedy swaps the two in one step.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from modules import devices

from ...patching import report
from ...patching.rules import runner
from ...runtime import notices
from ...runtime.cuda import cards
from .. import fp16_sums, settings
from ..hosts import A1111, half_mode
from ..session import BACKEND, UPDATE, Session

_REPORT_IT = "Press “Copy report”, and send the text with a bug report."
_REMEDIES = {fp16_sums.TOPIC: "Turn that setting off.", BACKEND: "Set Backend to auto.", UPDATE: ""}
_REMEDIES[report.TOPIC] = f"The picture is the same, but it comes later than it could. {_REPORT_IT}"
_LOSSES = {  # what other code did to the last decode, and the remedy
    "both": (
        "ran the VAE itself, so FastNorm could neither prevent a black picture nor use its strips",
        "Turn its VAE option off. FastNorm's strips make large pictures fit.",
    ),
    "memory": (
        "took whole images from inside the VAE, so strips save little memory",
        "If large pictures run out of memory, turn it off.",
    ),
    "range": (
        "changed numbers inside the VAE that are too large for half precision, which spoilt the picture",
        "Turn it off, or run the VAE in float32.",
    ),
}


class Advice(NamedTuple):
    text: str
    remedy: str
    is_fault: bool = False
    """Whether a setting cannot do what it says, or a gain is lost."""


def on(status: dict[str, Any], session: Session) -> list[Advice]:
    """`status` is the status route's report."""
    host = session.host
    found = _on_a_cpu(status, session), _on_kernels(status), _on_the_model(status), _on_precision(status, host)
    return [
        advice
        for some in (*found, _on_the_decode(status["last_decode"]), _on_the_card(host), _on_notices(status, host))
        for advice in some
    ]


def headline(status: dict[str, Any], advice: list[Advice]) -> dict[str, str]:
    """The panel's first line, and its lamp: "on", "off" or "warning"."""
    swapped = any(status["norms"].values())
    is_on = swapped or (status["enabled"] and not status["pending"])
    if any(item.is_fault for item in advice):
        return {"text": f"{'On' if is_on else 'Off'}, but see the warning below", "lamp": "warning"}
    if swapped or not is_on:
        return {"text": "On" if is_on else "Off", "lamp": "on" if is_on else "off"}
    return {
        "text": "On, but nothing applies to this model" if status["model"] else "On, waiting for a model",
        "lamp": "off",
    }


def _on_a_cpu(status: dict[str, Any], session: Session) -> Iterator[Advice]:
    if not session.host.needs_half_mode() or status["pending"]:
        return
    if not session.is_in_half_mode():
        is_possible = _cpu_has_half_mode() and not session.host.full_precision_flags()
        remedy = "Turn Half mode on." if is_possible else "Add --no-half to COMMANDLINE_ARGS, and restart the WebUI."
        yield Advice("The WebUI cannot generate: its model is in half precision, and there is no card.", remedy, True)
    elif not status["enabled"]:
        text = "In half precision, a picture can take hours on a CPU without FastNorm."
        yield Advice(text, "Turn FastNorm on.")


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
        yield Advice(f"torch's own group norm is running, as {status['fallback']}.", remedy, True)
    if status["backend"] == "naive":
        yield Advice("The naive backend is slower than no FastNorm at all.", "Set Backend to auto.")


def _on_the_model(status: dict[str, Any]) -> Iterator[Advice]:
    is_settled = status["enabled"] and status["dtypes"]["unet"] and not (status["fallback"] or status["pending"])
    if not is_settled or status["norms"]["unet"]:
        return
    if status["norms"]["vae"]:
        text = "FastNorm works on this model's VAE only. Like Flux and SD3, its denoiser has no group norms."
        yield Advice(text, "Nothing is wrong.")
    elif settings.read().vae:
        yield Advice("This model has no group norms, so FastNorm has nothing to speed up.", "Nothing is wrong.")
    else:
        yield Advice(
            "This model's denoiser has no group norms, so only its VAE could gain.", "Turn on “Use it in the VAE too”."
        )


def _on_the_decode(decode: dict[str, Any] | None) -> Iterator[Advice]:
    if decode and "lost" in decode:
        deed, remedy = _LOSSES[decode["lost"]]
        yield Advice(f"In the last picture, “{decode['by']}” {deed}.", remedy, True)


def _on_precision(status: dict[str, Any], host: A1111) -> Iterator[Advice]:
    if (status["dtypes"]["unet"] or "").startswith("float8"):
        yield Advice(
            "FP8 weights are converted at every step, which takes time that FastNorm cannot save.",
            "If the model fits in memory without FP8, turn it off.",
        )
    flags = host.full_precision_flags()
    text = f"With {flags}, the model stays in float32, which takes twice the memory"
    if flags and devices.device.type != "cpu":
        remedy = f"Unless you need that against black pictures, take {flags} out of COMMANDLINE_ARGS, and restart."
        yield Advice(f"{text} and is slower on most cards.", remedy)
    elif "--no-half" in flags and _cpu_has_half_mode() and type(host) is A1111:
        yield Advice(f"{text}.", f"To save that memory, {_swap(flags, '--force-fp16')}")


def _on_the_card(host: A1111) -> Iterator[Advice]:
    if (card := cards.nvidia(devices.device)) and card.arch == 75 and not card.has_tensor_cores:
        flags = ", add --upcast-sampling --no-half-vae to COMMANDLINE_ARGS, and restart" * (type(host) is A1111)
        yield Advice(
            f"The {card.name} has no tensor cores, so it gains less. In half precision, GTX 16 series cards can give "
            "black or green pictures.",
            f"Leave Channels-last layout on auto. If you get such pictures, turn Half mode off{flags}.",
        )


def _on_notices(status: dict[str, Any], host: A1111) -> Iterator[Advice]:
    """Those that the advice above has not covered."""
    for topic, message in notices.standing().items():
        if topic == half_mode.TOPIC:
            is_fault = "FP8" not in message
            yield Advice(f"FastNorm: {message}", _to_leave_half_mode(host), is_fault)
        elif topic != status["fallback"]:
            is_fault = topic in (fp16_sums.TOPIC, BACKEND, "patching", runner.CHECK)
            yield Advice(f"FastNorm: {message}", _REMEDIES.get(topic, _REPORT_IT), is_fault)


def _to_leave_half_mode(host: A1111) -> str:
    if host.needs_half_mode():
        return ""
    if not half_mode.flag_is_given():
        return "To end this message, turn Half mode off."
    if devices.device.type == "cpu" and type(host) is A1111 and not half_mode.cpu_has_half_operations():
        return f"To end this message, {_swap('--force-fp16', '--no-half')}"  # the flag stands in for that one
    return "To end this message, take --force-fp16 out of COMMANDLINE_ARGS, and restart."


def _swap(old: str, new: str) -> str:
    return f"replace {old} with {new} in COMMANDLINE_ARGS, and restart."


def _cpu_has_half_mode() -> bool:
    return hasattr(devices, "force_fp16") and half_mode.cpu_has_half_operations()
