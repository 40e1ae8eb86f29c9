"""Bind the few calls of the CUDA driver that load and launch kernels. None of these calls waits for the GPU."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p

from . import nvml
from .errors import CudaError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
SIGNATURES: dict[str, tuple[type, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetPCIBusId": (c_char_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuDeviceGraphMemTrim": (c_int,),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
}
_OPTIONAL = ("cuDriverGetVersion", "cuGetErrorName", "cuDeviceGetPCIBusId", "cuDeviceGraphMemTrim")
"""The functions that a driver may lack, since the kernels run without them."""
_MAX_BLOCKS = 2**31 - 1

Launches = Sequence[tuple[str, int]]
"""A list of kernels to launch, each as its name and its number of blocks."""


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
        for function, argtypes in SIGNATURES.items():
            if function not in _OPTIONAL or hasattr(library, function):
                getattr(library, function).argtypes = argtypes
    except (OSError, AttributeError) as error:
        raise CudaError(f"NVIDIA's driver could not be loaded: {error}") from error
    return library


def _call(function: str, *arguments: object) -> None:
    if not hasattr(_library(), function):
        raise CudaError(f"NVIDIA's driver has no {function}")
    if status := getattr(_library(), function)(*arguments):
        raise _error(function, status)


def _error(function: str, status: int) -> CudaError:
    name = c_char_p()
    if hasattr(_library(), "cuGetErrorName"):
        _library().cuGetErrorName(status, byref(name))
    return CudaError(f"{function} gave {name.value.decode() if name.value else f'error {status}'}")


def version() -> str:
    """Return the driver's version, such as "551.23 (CUDA 12.4)".

    Many releases share a CUDA version, and only NVML tells them apart.
    """
    cuda = c_int()
    if hasattr(_library(), "cuDriverGetVersion"):
        _call("cuDriverGetVersion", byref(cuda))
    return f"{nvml.driver_release()} (CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10})"


def bus_id(card_index: int) -> bytes:
    """Return the card's PCI address, by which NVML finds it.

    NVML numbers cards in another order than CUDA, and ignores CUDA_VISIBLE_DEVICES.
    """
    card, name = c_int(), ctypes.create_string_buffer(32)
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(card), card_index)
    _call("cuDeviceGetPCIBusId", name, len(name), card)
    return name.value


def trim_graph_memory(card_index: int) -> None:
    """Free the memory of destroyed graphs, which the driver keeps under the allocator `cudaMallocAsync`."""
    card = c_int()
    _call("cuDeviceGet", byref(card), card_index)
    _call("cuDeviceGraphMemTrim", card)


class Module:
    """A cubin's kernels, loaded for good into a card's primary context, which is the one that torch uses."""

    def __init__(self, card_index: int, cubin: bytes, kernels: Iterable[str]) -> None:
        card, self._context, module = c_int(), c_void_p(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(card), card_index)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), card)
        self._functions = {kernel: c_void_p() for kernel in kernels}
        pushed = self._enter()
        try:
            _call("cuModuleLoadData", byref(module), cubin)
            # All now: the driver loads a kernel when it is first asked for, and may wait for the GPU to do so.
            for kernel, function in self._functions.items():
                _call("cuModuleGetFunction", byref(function), module, kernel.encode())
        finally:
            self._leave(pushed)

    def launcher(self, launches: Launches, threads: int, stream: Callable[[], int]) -> Callable[[bytes], None]:
        """Return a function that queues each kernel with a job as its argument. The driver copies the job at once."""
        grids = [(self._functions[kernel], blocks) for kernel, blocks in launches]
        # These two have no `argtypes`, whose conversions would double the cost of a launch.
        get_context, launch_kernel, context = _library()["cuCtxGetCurrent"], _library()["cuLaunchKernel"], self._context

        def launch(job: bytes) -> None:
            current, arguments, queue = c_void_p(), byref(c_char_p(job)), c_void_p(stream())
            get_context(byref(current))
            pushed = current.value != context.value and self._enter()
            try:
                for function, blocks in grids:
                    if blocks > _MAX_BLOCKS:  # ctypes would wrap it round
                        raise CudaError(f"{blocks} blocks are more than one launch can have")
                    if status := launch_kernel(function, blocks, 1, 1, threads, 1, 1, 0, queue, arguments, None):
                        raise _error("cuLaunchKernel", status)
            finally:
                if pushed:
                    self._leave(pushed)

        return launch

    def _enter(self) -> bool:
        """Make the card's context current, and return whether that took a push.

        A new thread has no context, and torch's current device may be another card.
        """
        current = c_void_p()
        _call("cuCtxGetCurrent", byref(current))
        if current.value == self._context.value:
            return False
        _call("cuCtxPushCurrent_v2", self._context)
        return True

    def _leave(self, pushed: bool) -> None:
        if pushed:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))
