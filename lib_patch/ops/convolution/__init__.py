"""Convolution and linear layers on the CPU, each with what follows it, on oneDNN or our Winograd kernel."""
