"""A long decode shows in the WebUI's bar, and stops at Interrupt."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from lib_patch.record.plan import execution

pytestmark = pytest.mark.usefixtures("no_grad")
Z = torch.randn(1, 4, 8, 8)


@pytest.fixture
def texts(host, monkeypatch):
    """What the bar said at each step. Interrupt is pressed at the step `host.press_at`."""

    def make(self, *arguments, own=execution.Execution._make):
        found.append(host.shared.state.textinfo)
        host.shared.state.interrupted |= len(found) == host.press_at
        return own(self, *arguments)

    found, host.press_at = [], None
    host.load_scripts()
    host.load_model()
    monkeypatch.setattr("lib_patch.webui.progress.LONG", 0)
    monkeypatch.setattr(execution.Execution, "_make", make)
    return found


def test_the_bar_shows_the_share_and_is_then_cleared(host, texts):
    host.generate(Z)
    assert (texts[1], "Decoding 9" in str(texts), host.shared.state.textinfo) == ("Decoding 0%", True, None)


def test_interrupt_keeps_the_finished_pictures_and_drops_the_others(host, texts):
    request = host.request()
    request.seeds = [1, 2, 3]
    host.script.process(request)
    host.script.process_batch(request)
    batch = SimpleNamespace(images=[first := host.vae(Z)[0]])
    host.press_at = len(texts) + 5
    batch.images += [host.vae(Z)[0], host.vae(Z)[0]]
    host.script.postprocess_batch(request)
    host.script.postprocess_batch_list(request, batch)
    assert ([picture is first for picture in batch.images], request.seeds) == ([True], [1, 2, 3])
    assert len(texts) == host.press_at + 1
    assert host.status()["last_decode"] == {"why_not": "it was stopped", "stopped": True}
    assert torch.equal(host.vae(Z)[0], first), "an extension's own decode, after the batch"


@pytest.mark.parametrize("case", ["while sampling", "a short decode", "another thread"])
def test_what_interrupt_does_not_stop(host, texts, case, monkeypatch):
    host.generate(Z)
    host.script.process_batch(host.request())
    host.press_at, host.shared.state.interrupted = len(texts) + 5, case == "while sampling"
    monkeypatch.setattr("lib_patch.webui.progress.LONG", 1000 * (case == "a short decode"))
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(torch.no_grad()(host.vae), Z).result() if case == "another thread" else host.vae(Z)
    assert torch.equal(y, host.picture)
