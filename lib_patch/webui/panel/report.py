"""Write the text that "Copy report" copies. It leaves out the model's name and every path, which are private."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from modules import devices, shared

from ... import __version__
from ...measure import diagnosis, machine
from ...patching.report import describe
from ...runtime.cuda import cards
from .. import settings
from ..hosts import Host

_TELLING_FLAGS = re.compile("half|fp8|fp16|fp32|bf16|upcast|attention|xformers|vram|channelslast")
_PATH = re.compile(r"""(?<![\w<])(?:[A-Za-z]:|~)?[\\/](?:.*[\\/])?[^,'")\n]+""")
"""A folder's name may hold spaces, so a path runs to the line's last separator, and then to a punctuation mark."""


def markdown(host: Host, status: dict[str, Any], measurement: dict[str, Any] | None) -> str:
    card = cards.nvidia(devices.device)
    flags = [name for name, value in vars(shared.cmd_opts).items() if value is True and _TELLING_FLAGS.search(name)]
    flags += [
        f"precision {precision}" for precision in {getattr(shared.cmd_opts, "precision", "autocast")} - {"autocast"}
    ]
    facts = {
        "FastNorm": __version__,
        "WebUI": f"{host.name} {_host_version()}",
        "Device": card.name if card else f"{devices.device}, {machine.cpu_name()}",
        "Flags": " ".join(f"--{name.replace('_', '-')}" for name in flags) or "none for precision, attention or memory",
        "Precision": ", ".join(f"{part} {dtype}" for part, dtype in status["dtypes"].items()),
        "Attention": f"{status['attention']}{', by cuDNN' * status['cudnn_attention']}",
        "Replay": status["replay"] or "none, because it needs an NVIDIA card",
        "Settings": settings.describe(settings.read()),
    }
    lines = [f"- **{name}:** {fact}" for name, fact in facts.items()]
    if measurement and measurement["results"]:
        lines += _measured(measurement)
    if measurement and measurement["phase"] == "failed":
        lines.append(f"\n{measurement['message']}")
    facts = {key: str(value) for key, value in status.items() if key not in ("model", "rules", "notices")}
    facts |= {f"notice {number}": notice for number, notice in enumerate(status["notices"], 1)}
    facts |= {row["rule"]: describe(row) for row in status["rules"]}
    details = diagnosis.lines([(f"  {key}", fact) for key, fact in facts.items()])
    text = "\n".join([*lines, "", "<details><summary>Details</summary>", "", "```", *details, "```", "", "</details>"])
    text = _PATH.sub("(a path)", text)
    return text.replace(status["model"], "(the model)") if status["model"] else text


def _host_version() -> str:
    git_tag = getattr(sys.modules.get("launch") or sys.modules.get("modules.launch_utils"), "git_tag", None)
    return git_tag() if git_tag else "of unknown version"


def _measured(measurement: dict[str, Any]) -> Iterator[str]:
    yield f"\nMeasured at {measurement['size']} x {measurement['size']}, with {measurement['settings']}."
    for result in measurement["results"]:
        yield f"\n| {result['title']} | it/s | s/it | Peak MB, besides weights | Difference |\n|---|---|---|---|---|"
        for row in result["rows"]:
            difference = "NaN" if row["difference"] is None else f"{row['difference']:.3%}"
            speed = f"{1 / row['seconds']:.3g} | {row['seconds']:.3g}"
            yield f"| {row['name']} | {speed} | {row['peak_bytes'] / 1e6:.0f} | {difference} |"
        yield from (f"\n{row['name']}: {row['note']}." for row in result["rows"] if row["note"])
    if measurement["recommendation"]:
        yield f"\n{measurement['recommendation']}"
