"""Convolution and linear layers on the CPU, each with what follows it, on our own kernels or oneDNN."""
