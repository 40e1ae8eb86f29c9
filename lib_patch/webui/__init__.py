"""The WebUI extension: the only code that imports the host's `modules`."""
