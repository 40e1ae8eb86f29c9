"""Run convolution and linear layers on the CPU, fused with the add or activation that follows them.

An *engine* does the work: one of our two kernels, or oneDNN.
"""
