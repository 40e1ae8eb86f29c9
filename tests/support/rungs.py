"""Compare a recorded call with stock on each rung. This needs no library but torch, so hosts' Pythons can use it."""

import torch

from lib_patch import record

LEVEL = 2 / 255


def seeded(model):
    """Every weight is drawn, whatever library built the model, and the activations keep a size near 1."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_filter = parameter.dim() > 1 and parameter.shape[1:].numel() > 1 and "gamma" not in name
        is_gain = not is_filter and name.endswith(("weight", "gamma"))
        parameter.data.normal_(float(is_gain), 0.7 * parameter[0].numel() ** -0.5 if is_filter else 0.1)
    return model.eval()


RUNGS = {
    "whole video": record.Rung(whole_video=True),
    "frames": record.Rung(),
    "parked frames": record.Rung(by_samples=True, parks=True),
    "strips": record.Rung(rows=8, by_samples=True),
    "parked strips": record.Rung(rows=3, by_samples=True, parks=True),
}


def compare(call, rungs=RUNGS, **options):
    """Compare a recorded call with stock on each rung. Return the worst error in levels, and the last outcome."""
    torch.manual_seed(1)
    expected, worst = call().clone(), 0
    assert expected.std() > 0.05
    for name in rungs:
        torch.manual_seed(1)
        y = record.run(
            call, record.Options(channels_last=True, rung=RUNGS[name], **options), outcome := record.Outcome()
        )
        assert (type(y), y.shape, y.dtype) == (torch.Tensor, expected.shape, expected.dtype)
        assert not outcome.large_shown() or outcome.has_gained(), outcome.shown
        worst = max(worst, float((y - expected).abs().max()) / LEVEL)
    return worst, outcome
