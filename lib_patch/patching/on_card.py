"""The self-check's subprocess: run every kernel of an operation, and the rewrite that uses it, against float64."""

import json
import sys

import torch

from ..ops.registry import OPERATIONS
from ..runtime.cuda import cards
from ..runtime.cuda.self_check import PASSED, REPORT
from ..runtime.notices import one_line
from . import card_cases


def main(index: int, *names: str) -> None:
    """Try the named operations, or all."""
    try:
        for name in names or OPERATIONS:
            compare(torch.device("cuda", index), name)
        verdict = PASSED
    except Exception as error:
        verdict = one_line(error)
    print(f"\n{REPORT}{json.dumps(verdict)}", flush=True)  # JSON is ASCII, whatever the console's code page
    sys.exit(verdict != PASSED)


def compare(device: torch.device, name: str) -> None:
    OPERATIONS[name].on_cards.load_unchecked(cards.find(device))
    torch.manual_seed(0)
    OPERATIONS[name].try_on_card(device)
    card_cases.try_on(device, name)
