"""Normalise each pixel by the root mean square of its channels, with a fused SiLU, as in Wan's and Qwen-Image's VAE."""

from torch import Tensor

from .. import checks
from ..dispatch import BACKENDS, Operation
from . import cases, cpu, cuda, reference


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, act: str | None = None, backend: str = "auto"
) -> Tensor:
    """Normalise each pixel of `x`, of shape (N, C, ...), and return it in the same dtype and layout.

    1. Divide by sqrt(the mean of the squares of its channels + `eps`).
    2. Multiply by `weight`, of shape (C,).
    3. Apply `act`: None or "silu".

    `backend` is as in `group_norm`. The kernels take channels-last input, and leave other input to plain torch.
    """
    _check(x, weight, eps, False)
    checks.choice("act", act, (None, "silu"))
    checks.choice("backend", backend, BACKENDS)
    return RMS_NORM(backend, (x, weight), (float(eps), act == "silu"))


def _check(x: Tensor, weight: Tensor | None, eps: float, _: bool) -> None:
    checks.channels_first(x)
    checks.companion("weight", weight, (x.shape[1],), x)
    checks.eps(eps)


RMS_NORM = Operation(
    "rms_norm", reference.rms_norm, reference.rms_norm, {"cpu": cpu, "cuda": cuda}, cases.try_on, _check
)
