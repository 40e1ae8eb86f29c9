"""Add a residual block's two branches and their convolutions' biases in one pass. cuDNN takes a pass for each bias."""

from ..dispatch import Operation
from . import cases, cuda
from .reference import residual

RESIDUAL = Operation("residual", residual, residual, {"cuda": cuda}, cases.try_on)
