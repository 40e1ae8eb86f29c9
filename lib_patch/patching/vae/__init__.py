"""One runner for a whole known encoder or decoder: fp16 that does not overflow, and exact strips. See docs/vae.md."""
