"""The ComfyUI custom nodes and their switch in Settings. Only this package imports ComfyUI."""
