"""Measure time and peak memory, and describe this machine, for the commands and the WebUI's panel."""
