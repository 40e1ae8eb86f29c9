"""Run a VAE or an upscaler for a host, from a record of its calls where that gains, and otherwise as it is.

The WebUIs, ComfyUI and `apply` all use this interface: `run_vae` and `upscale` run a model, `estimate` answers a
host's question about memory, and `last_run` says how the last call went.
"""

from ..record import GiveUp, Options
from .checks import CHECK, STREAM_CHECK, WIDE_CHECK, obstacle
from .report import Run, file_of
from .state import State, last_run, state_of
from .upscaler import Refusal, upscale, upscale_or_step_aside
from .vae import estimate, run_vae

__all__ = [
    "CHECK",
    "STREAM_CHECK",
    "WIDE_CHECK",
    "GiveUp",
    "Options",
    "Refusal",
    "Run",
    "State",
    "estimate",
    "file_of",
    "last_run",
    "obstacle",
    "run_vae",
    "state_of",
    "upscale",
    "upscale_or_step_aside",
]
