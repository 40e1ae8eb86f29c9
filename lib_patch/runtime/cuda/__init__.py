"""CUDA with no toolkit: kernels compiled by the NVRTC that torch ships, and launched through the driver."""
