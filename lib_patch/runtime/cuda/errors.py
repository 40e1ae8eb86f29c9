"""The error that the CUDA runtime raises, in a file of its own so that every other file may import it."""

from ..notices import Explained


class CudaError(Explained):
    """An error that says why our CUDA kernels cannot run."""
