"""GEGLU, the gate of a transformer's feed-forward layer, in one pass: values * gelu(gates)."""

from ..dispatch import Operation
from . import cases, cpu, cuda
from .reference import geglu

GEGLU = Operation("geglu", geglu, geglu, {"cpu": cpu, "cuda": cuda}, cases.try_on)
