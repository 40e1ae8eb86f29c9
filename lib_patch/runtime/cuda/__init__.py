"""Run CUDA kernels with no toolkit: the NVRTC that torch ships compiles them, and the driver launches them."""
