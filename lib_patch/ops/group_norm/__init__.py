"""Group normalisation, with a fused add before it and a fused SiLU after it."""

from torch import Tensor

from .. import checks
from ..dispatch import BACKENDS, Operation
from . import cases, cpu, cuda, reference


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    add: Tensor | None = None,
    act: str | None = None,
    backend: str = "auto",
) -> Tensor:
    """Normalise `x`, of shape (N, C, ...), and return it in the same dtype and layout.

    1. Add `add`, of shape (N, C), to every pixel.
    2. Split each sample's channels into `num_groups` runs. From each, subtract its mean and divide
       by sqrt(biased variance + `eps`).
    3. Multiply by `weight` and add `bias`, both of shape (C,).
    4. Apply `act`: None or "silu".

    `backend` is "auto", "naive" (plain torch operations), "cpu" (the Numba kernel) or "cuda".
    "auto" falls back and says why once; a named backend that cannot run raises.
    """
    _check(x, weight, bias, add, None, num_groups, eps, False)
    checks.choice("act", act, (None, "silu"))
    checks.choice("backend", backend, BACKENDS)
    return GROUP_NORM(backend, (x, weight, bias, add, None), (int(num_groups), float(eps), act == "silu"))


def _check(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    channel_add: Tensor | None,
    num_groups: int,
    eps: float,
    silu: bool,
) -> None:
    """Check the arguments. `channel_add` is the bias of the convolution before, and so is the same for every sample."""
    checks.channels_first(x)
    samples, channels = x.shape[:2]
    checks.groups(num_groups, channels)
    if x.numel() == num_groups:
        raise ValueError(
            f"x of shape {tuple(x.shape)} is too small for {num_groups} groups: "
            "batch x channels per group x pixels must exceed 1"
        )
    checks.companion("weight", weight, (channels,), x)
    checks.companion("bias", bias, (channels,), x)
    checks.companion("add", add, (samples, channels), x)
    checks.companion("channel_add", channel_add, (channels,), x)
    checks.eps(eps)


GROUP_NORM = Operation(
    "group_norm", reference.naive, reference.with_torchs_kernel, {"cpu": cpu, "cuda": cuda}, cases.try_on, _check
)
