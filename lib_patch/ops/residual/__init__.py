"""The add at the end of a residual block, with the biases of the convolutions before it. cuDNN gives each a pass."""

from ..dispatch import Operation
from . import cases, cuda
from .reference import residual

RESIDUAL = Operation("residual", residual, residual, {"cuda": cuda}, cases.try_on)
