"""Attention is found in the calls, however it is spelled, and gives float64's numbers where fp16 would overflow."""

import pytest
import torch
from einops import rearrange
from torch.nn import functional

from lib_patch import record
from lib_patch.record.nodes import attention

pytestmark = pytest.mark.usefixtures("no_grad")
FACTOR = 16**-0.5


def in_slices(q, k, v):
    y = torch.zeros_like(v.mT)
    for start in range(0, q.shape[1], 20):
        scores = torch.bmm(q[:, start : start + 20], k.mT) * FACTOR
        y[:, :, start : start + 20] = torch.bmm(v.mT, functional.softmax(scores, dim=2, dtype=q.dtype).permute(0, 2, 1))
    return y.mT


def scores_of(q, k):
    return torch.baddbmm(q.new_empty(1, 1, 1), q, k.transpose(1, 2), alpha=FACTOR, beta=0)


def running_softmax(q, k, v):
    tops, sums, values = [], [], []
    for start in range(0, k.shape[1], 20):
        scores = scores_of(q, torch.narrow(k, 1, start, 20))
        top = torch.max(scores, -1, keepdim=True)[0].detach()
        weights = torch.exp(scores - top)
        tops.append(top.squeeze(-1)), sums.append(weights.sum(dim=-1))
        values.append(torch.bmm(weights, torch.narrow(v, 1, start, 20)))
    tops, sums, values = map(torch.stack, (tops, sums, values))
    shares = torch.exp(tops - torch.max(tops, 0, keepdim=True)[0])
    values *= torch.unsqueeze(shares, -1)
    return values.sum(dim=0) / torch.unsqueeze(sums * shares, -1).sum(dim=0)


def with_heads(q, k, v):
    heads = (rearrange(x, "b n (h c) -> b h n c", h=2) for x in (q, k, v))
    return rearrange(functional.scaled_dot_product_attention(*heads, scale=0.3), "b h n c -> b n (h c)")


SPELLINGS = {  # and whether it becomes one node
    "torch's": (functional.scaled_dot_product_attention, True),
    "with heads": (with_heads, True),
    "products": (lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, True),
    "upcast softmax": (lambda q, k, v: torch.bmm(scores_of(q, k).float().softmax(dim=-1).to(v.dtype), v), True),
    "in slices": (in_slices, True),
    "running softmax": (running_softmax, False),
    "einsum": (lambda q, k, v: torch.einsum("bij,bjc->bic", torch.einsum("bic,bjc->bij", q, k).softmax(2), v), False),
    "softmax over the queries": (lambda q, k, v: (q @ k.mT).softmax(1) @ v, False),
    "no softmax": (lambda q, k, v: (q @ k.mT * 1e-3) @ v, False),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("offset", [0, 100], ids=["small scores", "scores beyond fp16"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling(name, offset, device, monkeypatch):
    def forward(x, weights):
        normed = functional.group_norm(x, 4)
        q, k, v = (functional.conv2d(normed, w, w[:, 0, 0, 0] + n).flatten(2).mT for w, n in zip(weights, offsets))  # noqa: B905
        return spelling(q, k, v)

    def compute(self, *arguments, own=attention.Attention.compute):
        found.append(self.shape)
        return own(self, *arguments)

    (spelling, is_one_node), found, offsets = SPELLINGS[name], [], (offset, offset, 0)
    monkeypatch.setattr(attention.Attention, "compute", compute)
    monkeypatch.setattr(attention, "QUERIES", 16)
    x, weights = torch.randn(2, 16, 5, 8).half(), (torch.randn(3, 16, 16, 1, 1) / 4).half()
    exact, x, weights = forward(x.double(), weights.double()), x.to(device), weights.to(device)
    y = record.run(lambda: forward(x, weights), record.Options(wide_attention=True))
    assert (y.dtype, bool(found)) == (torch.float16, is_one_node)
    assert (y.cpu() - exact).norm() < (0.2 if offset and name == "einsum" else 0.03 if offset else 0.003) * exact.norm()
