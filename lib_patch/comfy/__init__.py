"""The ComfyUI custom node. Only this package imports ComfyUI."""
