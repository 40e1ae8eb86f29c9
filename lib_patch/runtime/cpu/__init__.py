"""The tools that build and run CPU kernels.

Numba is imported when a kernel is first needed, so a GPU run never pays for it.
"""
