"""Print what FastNorm finds and chooses on this machine, for a bug report."""

import argparse
import contextlib
import itertools

from ..measure import diagnosis
from ..ops.registry import OPERATIONS
from ..runtime.cuda import cards, self_check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recheck", action="store_true", help="run the CUDA self-check again, whatever it gave before")


def run(arguments: argparse.Namespace) -> None:
    devices = diagnosis.cuda_devices() if arguments.recheck else []
    for device, name in itertools.product(devices, OPERATIONS):
        with contextlib.suppress(Exception):  # the report says why
            self_check.require_pass(cards.find(device), name, afresh=True)
    for line in diagnosis.lines():
        print(line, flush=True)
