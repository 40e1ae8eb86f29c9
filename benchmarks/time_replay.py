"""Time a step in half mode on a real card: stock, FastNorm with and without replay, and torch.compile's CUDA graphs."""

import argparse
import copy
import functools
import json
import sys
import time
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lib_patch
from lib_patch.cli.bench import workloads
from lib_patch.measure import timing
from lib_patch.patching import replay
from lib_patch.runtime.cuda import graphs, self_check
from lib_patch.runtime.undo import UndoLog

NAMES = ("SD 1.5 UNet step, 512 px", "SDXL UNet step, 1024 px")
CARD, STEPS = torch.device("cuda", 0), 20


def in_half_mode(name, tiny):
    model, inputs = workloads.build(name, tiny, CARD, torch.float16, UndoLog())
    for layer in model.modules():
        if type(layer).__name__ == "GroupNorm32":
            layer.__class__ = nn.GroupNorm
    return model, inputs


def picture(model, inputs):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        model(*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def against_stock(stock, inputs, contenders, rounds):
    calls = {name: functools.partial(model, *inputs) for name, model in {"stock": stock, **contenders}.items()}
    seconds = timing.race(calls, rounds, CARD)
    return {name: {"ms": 1e3 * taken, "speed-up": seconds["stock"] / taken} for name, taken in seconds.items()}


def ours(stock, inputs, rounds):
    settings = {"no replay": False, "replay": True, "auto": None}
    models = {name: copy.deepcopy(stock) for name in settings}
    for name, setting in settings.items():
        lib_patch.apply(models[name], replay=setting)
    stock(*inputs), models["no replay"](*inputs)  # which loads the kernels
    first = {name: picture(model, inputs) for name, model in {"stock": stock, **models}.items()}
    found = against_stock(stock, inputs, models, rounds)
    for name, model in models.items():
        found[name] |= {"first picture's speed-up": first["stock"] / first[name], "replayed": replay.describe(model)}
    assert torch.equal(models["replay"](*inputs), models["no replay"](*inputs))
    found["replay"]["MB in graphs"] = graphs.held(CARD) / 1e6
    return found


def compiled(stock, inputs, rounds):
    model = torch.compile(copy.deepcopy(stock), mode="reduce-overhead")
    picture(model, inputs)
    return against_stock(stock, inputs, {"reduce-overhead": model}, rounds)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to rehearse")
    parser.add_argument("--compile", action="store_true", help="also time reduce-overhead, which takes minutes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments, report = parser.parse_args(), {}
    self_check.obstacle(CARD, replay.CHECK)  # or the first picture would wait for it
    for race in (ours, compiled)[: 1 + arguments.compile]:  # FastNorm replays nothing once the compiler has graphs
        for name in NAMES:
            try:
                found = race(*in_half_mode(name, arguments.tiny), arguments.rounds)
            except ImportError as error:
                print(f"\n{name} is skipped: {error}")
                continue
            print(f"\n{name}, on the {torch.cuda.get_device_name()}")
            for contender, figures in found.items():
                said = (
                    f"{key} {value:.2f}" if type(value) is float else f"{key}: {value}"
                    for key, value in figures.items()
                )
                print(f"{contender:<16}", ", ".join(said), flush=True)
            report[name] = found | report.get(name, {})
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
