"""Find what a user should know about their set-up, and give each finding a remedy.

A remedy must lead to a WebUI that generates, in the order given and through a restart. On a CPU, A1111 needs either
--no-half or half mode at every moment, so a remedy swaps the two in one step. A user may follow every remedy before
the restart, so only one remedy is ever about precision.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from modules import devices

from ... import runner
from ...patching import replay, report
from ...runtime import notices
from ...runtime.cuda import cards
from .. import fp16_sums, settings
from ..hosts import Host, half_mode
from ..session import UPDATE, Session

_IN_FLAGS = "in COMMANDLINE_ARGS, and restart."
_REPORT_IT = "Press “Copy report”, and send the text with a bug report."
_REMEDIES = {fp16_sums.TOPIC: "Turn that setting off.", UPDATE: ""}
_REMEDIES[report.TOPIC] = f"The picture is the same, but it comes later than it could. {_REPORT_IT}"
_REMEDIES[replay.TOPIC] = f"Your pictures are right, but come later than they could. {_REPORT_IT}"
_REMEDIES[half_mode.CASTING] = ""  # the advice on FP8 has it
_REMEDIES[half_mode.FLOAT32] = f"To end this message, replace --force-fp16 with --no-half {_IN_FLAGS}"
_REMEDIES |= dict.fromkeys(settings.FIELDS, "Check that setting above, and press “Apply settings”.")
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


def overview(status: dict[str, Any], session: Session) -> dict[str, Any]:
    """Return the upper half of the panel: the status route's report, with a headline and advice on it."""
    advice = [
        *_on_precision(status, session),
        *_on_kernels(status),
        *_on_the_model(status),
        *_on_the_decode(status["last_decode"]),
        *_on_the_card(session.host),
        *_on_notices(status),
    ]
    return {"status": status, "headline": _headline(status, advice), "advice": [item._asdict() for item in advice]}


def _headline(status: dict[str, Any], advice: list[Advice]) -> dict[str, str]:
    """Return the panel's first line, and its lamp: "on", "off" or "warning"."""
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


def _on_precision(status: dict[str, Any], session: Session) -> Iterator[Advice]:
    host, on_a_cpu = session.host, devices.device.type == "cpu"
    flags, ignored = host.full_precision_flags(), notices.standing().get(half_mode.TOPIC)
    has_half = not on_a_cpu or host.has_half_mode_on_a_cpu()
    take_out, swap = _take_out(flags), way_to_half_mode(flags)
    cost = f"With {flags}, the model stays in float32, which takes twice the memory"
    if host.needs_half_mode() and status["pending"]:
        return
    if host.needs_half_mode() and (ignored or not session.wants_half_mode):
        text = "The WebUI cannot generate: its model is in half precision, and there is no card."
        if not has_half:
            remedy = "Add --no-half to COMMANDLINE_ARGS, and restart the WebUI."
        else:
            remedy = f"To mend that, {take_out if ignored else swap}" if flags else "Turn Half mode on."
        yield Advice(f"{text} FastNorm: {ignored}" if ignored else text, remedy, is_fault=True)
    elif ignored and flags and has_half:
        yield Advice(f"FastNorm: {ignored} {cost}.", f"To get half mode, {take_out}", is_fault=True)
    elif ignored:
        way = _take_out("--force-fp16") if half_mode.flag_is_given() else "turn Half mode off."
        yield Advice(f"FastNorm: {ignored}", f"To end this message, {way}", is_fault=True)
    elif flags and not on_a_cpu:
        yield Advice(f"{cost} and is slower on most cards.", f"Unless you need that against black pictures, {take_out}")
    elif flags and has_half:
        yield Advice(f"{cost}. Measure shows whether half mode is faster too.", f"To save that memory, {swap}")
    elif host.needs_half_mode() and not status["enabled"]:
        yield Advice("In half precision, a picture can take hours on a CPU without FastNorm.", "Turn FastNorm on.")


def way_to_half_mode(flags: str) -> str:
    """Return what to do on a CPU about the flags that keep the model in float32."""
    if half_mode.flag_is_given():
        return _take_out(flags)
    return f"replace {flags} with --force-fp16 {_IN_FLAGS}"


def _take_out(flags: str) -> str:
    return f"take {flags} out of COMMANDLINE_ARGS, and restart."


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
        yield Advice(f"torch's own group norm is running, as {status['fallback']}.", remedy, is_fault=True)
    if status["backend"] == "naive":
        yield Advice("The naive backend is slower than no FastNorm at all.", "Set Backend to auto.", is_fault=True)


def _on_the_model(status: dict[str, Any]) -> Iterator[Advice]:
    if (status["dtypes"]["unet"] or "").startswith("float8"):
        yield Advice(
            "FP8 weights are converted at every step, which takes time that FastNorm cannot save.",
            "If the model fits in memory without FP8, turn it off.",
        )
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
        yield Advice(f"In the last picture, “{decode['by']}” {deed}.", remedy, is_fault=True)


def _on_the_card(host: Host) -> Iterator[Advice]:
    if (card := cards.nvidia(devices.device)) and card.arch == 75 and not card.has_tensor_cores:
        remedy = "Leave Channels-last layout on auto."
        if (flags := host.flags_against_black_pictures) and not host.full_precision_flags():
            change = f"add {flags} to COMMANDLINE_ARGS, and restart."
            change = f"replace --force-fp16 with {flags} {_IN_FLAGS}" if half_mode.flag_is_given() else change
            remedy += f" If you get such pictures, turn Half mode off, {change}"
        yield Advice(
            f"The {card.name} has no tensor cores, so it gains less. In half precision, GTX 16 series cards can give "
            "black or green pictures.",
            remedy,
        )


def _on_notices(status: dict[str, Any]) -> Iterator[Advice]:
    """Yield advice for each standing notice that the other advice has not covered."""
    for topic, message in notices.standing().items():
        if topic not in (half_mode.TOPIC, status["fallback"]):
            is_fault = topic in (fp16_sums.TOPIC, half_mode.FLOAT32, "patching", runner.CHECK)
            yield Advice(f"FastNorm: {message}", _REMEDIES.get(topic, _REPORT_IT), is_fault=is_fault)
