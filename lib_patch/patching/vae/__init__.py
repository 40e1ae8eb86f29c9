"""Run an encoder or a decoder from a record of its calls: fp16 that does not overflow, and exact strips."""
