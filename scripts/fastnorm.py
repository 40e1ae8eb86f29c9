"""Registers FastNorm with the WebUI."""

from lib_patch.webui.extension import FastNormScript, register  # noqa: F401 - the host finds the class here

register()
