"""The extension for Stable Diffusion WebUI and its forks. Only this package imports the host's `modules`."""
