"""Parking's second stream, which runs late on the simulated GPU."""

import contextlib

import pytest
import torch

from lib_patch.runtime import parking
from support import simulated_gpu

pytestmark = pytest.mark.gpu


def round_trips(is_main_late):
    lot, strips = parking.StreamedLot(torch.device("cuda", 0), 2**10, 2**40), []
    with simulated_gpu.ahead(lot._stream) if is_main_late else contextlib.nullcontext():
        for key in range(3):
            lot.store(key, torch.full((2**8,), float(key), device="cuda"))
            lot.wait(key)
            strips.append(lot.load(key))
            lot.wait(key)
            strips[-1] = strips[-1].mean()
            lot.forget(key)
        lot.close()
    return torch.stack(strips).tolist()


@pytest.mark.parametrize(("is_main_late", "wait"), [(False, "wait_event"), (True, "wait_stream")])
def test_each_wait_is_there_and_is_needed(is_main_late, wait, monkeypatch):
    simulated_gpu.require()
    assert round_trips(is_main_late) == [0, 1, 2]
    monkeypatch.setattr(torch.cuda.Stream, wait, lambda *_: None)
    assert round_trips(is_main_late) != [0, 1, 2]
