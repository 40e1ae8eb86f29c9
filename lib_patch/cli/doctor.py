"""Print what FastNorm finds and chooses on this machine, for a bug report."""

import argparse
import contextlib
import io
import itertools
from collections.abc import Iterator

import torch
from torch import nn

from ..measure import diagnosis
from ..patching import report, walk
from ..patching.edits import Options
from ..runtime.cuda import cards, self_check
from ..runtime.notices import one_line
from ..self_checks import on_card
from .bench import workloads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recheck", action="store_true", help="run the CUDA self-check again, whatever it gave before")


def run(arguments: argparse.Namespace) -> None:
    devices = diagnosis.cuda_devices() if arguments.recheck else []
    for device, name in itertools.product(devices, on_card.NAMES):
        with contextlib.suppress(Exception):  # the report says why
            self_check.require_pass(cards.find(device), name, afresh=True)
    for line in diagnosis.lines(_known_code()):
        print(line, flush=True)


def _known_code() -> Iterator[tuple[str, str]]:
    """Yield which layers each rule patches in a model from each library.

    The panel's report does this for the WebUI's model.
    """
    builders = {
        "ldm": lambda: [
            workloads.WORKLOADS[name](False)[0] for name in ("SD 1.5 UNet step, 512 px", "VAE decode, 512 px")
        ],
        "sgm": lambda: [workloads.WORKLOADS["SDXL UNet step, 1024 px"](False)[0]],
        "diffusers": _diffusers_models,
    }
    for library, build in builders.items():
        try:
            with torch.device("meta"), contextlib.redirect_stdout(io.StringIO()):  # no weights, and ldm narrates
                model = nn.ModuleList(build())
        except Exception as error:
            yield library, "not installed" if isinstance(error, ImportError) else one_line(error)
            continue
        walk.patch(model, Options(channels_last=True, fuse=True))
        yield library, "what the rules take of its models"
        yield from ((f"  {row['rule']}", report.describe(row)) for row in report.coverage(model))


def _diffusers_models() -> list[nn.Module]:
    from diffusers import AutoencoderKL, UNet2DConditionModel

    return [UNet2DConditionModel(), AutoencoderKL()]
