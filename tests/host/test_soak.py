"""Long use leaves nothing behind."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .webui import only_on, running

pytestmark = only_on("a1111")
ROUNDS, WARM_UP = 200, 20
CHECKPOINTS = ("sd1-other", "sd1", "sdxl", "sdxl-other", "sd1")  # loaded in place, and built anew
LEAST = {"steps": 1, "width": 32, "height": 32}


def keep_asking(host, finished):
    for count, route in enumerate(itertools.cycle(["/fastnorm/v1/status", "/fastnorm/panel/state"])):
        host.call("GET", route)
        if finished.wait(0.05):
            return count


def test_soak(data):
    """A round switches the checkpoint, flips the toggle and generates, so every ten rounds repeat."""
    with running(data, "--force-fp16") as host, ThreadPoolExecutor() as pool:
        with host.options(fastnorm_enabled=False):
            stock, untouched = host.generate(), host.inspect()
        finished, pictures, readings = threading.Event(), {}, []
        askers = [pool.submit(keep_asking, host, finished) for _ in range(2)]
        try:
            for number in range(1, ROUNDS + 1):
                checkpoint, enabled = CHECKPOINTS[(number - 1) % 5], number % 2 == 0
                host.select(checkpoint)
                host.set(fastnorm_enabled=enabled)
                picture = host.generate(**LEAST)
                assert f"FastNorm: {enabled}" in host.infotext
                assert np.array_equal(pictures.setdefault((checkpoint, enabled), picture), picture), number
                if number % 10 == 0 and number >= WARM_UP:
                    readings.append(host.call("GET", "/probe/memory") | {"hooks": host.inspect()["hooks"]})
        finally:
            finished.set()
        requests = sum(asker.result() for asker in askers)
        host.set(fastnorm_enabled=False)
        assert np.array_equal(host.generate(), stock)
        assert (host.inspect()["hooks"], host.inspect()["ours"]) == (untouched["hooks"], 0)
        assert "Traceback" not in host.log()
        assert host.lines_of_ours() == []

    series = {name: [reading[name] for reading in readings] for name in readings[0]}
    print(f"{requests} status requests; every ten rounds: {series}")
    assert requests > ROUNDS
    for name in ("hooks", "packs"):
        assert max(series[name][1:]) <= series[name][0], name
    assert min(series["modules"][-5:]) <= min(series["modules"][:5])  # a status request holds one more for a moment
    assert np.median(series["resident"][-5:]) < 1.05 * np.median(series["resident"][:5])
