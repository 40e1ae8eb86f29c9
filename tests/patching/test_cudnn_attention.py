"""Where torch has no flash attention, a rule has it try cuDNN's first."""

import pytest
import torch
from torch.nn import functional

from lib_patch import apply
from lib_patch.runtime.cuda import cards, cudnn_attention, self_check
from lib_patch.runtime.cuda.errors import CudaError
from lib_patch.self_checks import on_card
from support import a1111_code, models

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_grad")]
CARD = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def as_on_windows(monkeypatch):
    if not cudnn_attention.is_possible(CARD):
        pytest.skip("needs torch 2.6 and an RTX 30 or later")
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    monkeypatch.setattr(cudnn_attention, "FEW_ELEMENTS", 2**10)
    cudnn_attention.is_in_use.cache_clear()
    yield
    cudnn_attention.is_in_use.cache_clear()


OBSTACLES = {
    "flash attention": (torch.backends.cuda, "is_flash_attention_available", lambda: True),
    "an RTX 20": (cards, "nvidia", lambda _: cards.Card(0, "NVIDIA GeForce RTX 2060", 75)),
    "a failed self-check": (self_check, "obstacle", lambda *_: "it failed"),
    "the user's own choice": (torch.backends.cuda, "mem_efficient_sdp_enabled", lambda: False),
}


@pytest.mark.parametrize(
    ("width", "side", "obstacle", "is_cudnns"),
    [(64, 4, None, True), (64, 2, None, False), (160, 4, None, False), *((64, 4, name, False) for name in OBSTACLES)],
)
def test_the_rule(width, side, obstacle, is_cudnns, monkeypatch):
    def attention(*args, own=functional.scaled_dot_product_attention, **kwargs):
        seen.append(torch._C._get_sdp_priority_order()[0] == 3 and not torch.backends.cuda.flash_sdp_enabled())
        return own(*args, **kwargs)

    library, seen = models.library("ldm", "attention"), []
    monkeypatch.setattr(library.CrossAttention, "forward", a1111_code.stand_in_for_sdp(monkeypatch))
    model = library.SpatialTransformer(width, 1, width, context_dim=[8], use_checkpoint=False)
    model = models.seeded(model).to(CARD, torch.half)
    inputs = [torch.randn(shape).to(CARD, torch.half) for shape in ((1, width, side, side), (1, 5, 8))]
    expected = model(*inputs)
    apply(model, channels_last=True)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention)
    if obstacle:
        monkeypatch.setattr(*OBSTACLES[obstacle])
    torch.testing.assert_close(model(*inputs), expected, rtol=1e-2, atol=1e-2)
    assert (seen, torch.backends.cuda.flash_sdp_enabled()) == ([is_cudnns] * 2, True)


def test_the_self_check_compares_with_float64(monkeypatch):
    def off_by_a_little(*args, own=functional.scaled_dot_product_attention):
        return own(*args) * (1 if torch.backends.cuda.math_sdp_enabled() else 1.003)

    on_card.compare(CARD, cudnn_attention.CHECK)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", off_by_a_little)
    with pytest.raises(CudaError, match="with heads of 40 it is off by"):
        on_card.compare(CARD, cudnn_attention.CHECK)
