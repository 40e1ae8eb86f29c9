from ..notices import Explained


class CudaError(Explained):
    """Why our kernels cannot run."""
