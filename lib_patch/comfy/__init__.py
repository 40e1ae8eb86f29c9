"""FastNorm's custom nodes for ComfyUI, and its switch in Settings. Only this package imports ComfyUI."""
