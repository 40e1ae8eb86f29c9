"""Add a convolution's bias, and apply a leaky ReLU with a float32 slope for each channel, in one pass."""

from ..dispatch import Operation
from . import cases, cuda
from .reference import leaky

LEAKY = Operation("leaky", leaky, leaky, {"cuda": cuda}, cases.try_on)
