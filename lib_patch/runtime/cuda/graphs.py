"""Capture CUDA graphs into one pool of memory for each card, replay them, and give that memory back.

Graphs that share a pool overwrite each other's results. So a replay copies its results out before another may start,
and all replays are queued on the card's default stream.
"""

import contextlib
import functools
import gc
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .. import torch_compat
from . import cards, driver

LOCK = threading.RLock()
"""The lock that is held while a graph is checked and launched, captured or destroyed.

Code that moves a weight holds it too.
"""
QUIET = threading.RLock()
"""The lock that is held during a capture, and is taken before `LOCK`.

Another thread holds it while making calls that could break a capture.
"""
MOST_GRAPHS = 128
SMALL_SHARE = 1 / 16
"""`trim` leaves a pool that is at most this share of the card's free memory."""


class Graph:
    """A captured call. `inputs` are the tensors that it reads its arguments from, and it writes to `outputs`."""

    def __init__(self, pool: "_Pool", inputs: Sequence[Tensor], constants: Sequence[Tensor]) -> None:
        self.captured = torch.cuda.CUDAGraph()
        self.inputs, self._constants = [*inputs], [*constants]
        self.outputs: list[Tensor] = []
        self.is_live = True
        self._pool = pool

    def replay(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Return results that belong to the caller, who holds `LOCK` and has checked `is_live`."""
        for place, argument in zip(self.inputs, arguments, strict=True):
            place.copy_(argument)
        self.captured.replay()
        return [output.clone() for output in self.outputs]

    def retire(self) -> None:
        """Stop using this graph.

        Graphs are destroyed only together, as destroying one can free a cuBLAS workspace that the others use.
        """
        with LOCK:
            self.drop_tensors()
            if 2 * sum(graph.is_live for graph in self._pool.graphs) < len(self._pool.graphs):
                release(self._pool.device)

    def drop_tensors(self) -> None:
        self.is_live, self.inputs, self.outputs, self._constants = False, [], [], []


class _Pool:
    def __init__(self, device: torch.device) -> None:
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        self.graphs: list[Graph] = []
        self.bytes = 0


_pools: dict[int, _Pool] = {}  # by the card's index


def held(device: torch.device) -> int:
    """Return the bytes that graphs hold. Torch reports most of them as cached, but only `release` makes them free."""
    pool = _pool_on(device)
    return pool.bytes if pool else 0


def count() -> int:
    return sum(len(pool.graphs) for pool in [*_pools.values()])


def release(device: torch.device | None = None) -> bool:
    """Destroy the graphs on that device, or on all, and hand their memory to the driver. Return whether there were any.

    Any thread may call this at any time. A model that goes on running is captured again.
    """
    if not _pools:
        return False
    with LOCK:
        pools = [*_pools.values()] if device is None else [*filter(None, [_pool_on(device)])]
        if not pools or torch.cuda.is_current_stream_capturing():
            return False
        for pool in pools:
            for graph in pool.graphs:
                graph.drop_tensors()
            del _pools[cards.index_of(pool.device)]
            while pool.graphs:
                pool.graphs.pop().captured.reset()
        torch.cuda.empty_cache()
        for pool in pools if torch.cuda.get_allocator_backend() == "cudaMallocAsync" else ():
            driver.trim_graph_memory(cards.index_of(pool.device))
        return True


def trim() -> None:
    """Release each pool that is large beside the card's free memory.

    Call this when a host wants memory and does not say how much.
    """
    for pool in [*_pools.values()]:
        if pool.bytes > SMALL_SHARE * free_memory(pool.device):
            release(pool.device)


def free_memory(device: torch.device) -> float:
    """Return the bytes that a pool can grow into. A capture cannot use the memory that torch has cached."""
    return min(torch.cuda.mem_get_info(cards.index_of(device))[0], cards.free_by_nvml(device))


def capture(
    device: torch.device, call: Callable[[], list[Tensor]], inputs: Sequence[Tensor], constants: Sequence[Tensor] = ()
) -> Graph:
    """Capture `call`, which has run before as usual. The graph keeps `inputs` and `constants` alive.

    If that fails, the card's graphs are released, torch is left as it was, and the error is raised.
    """
    with QUIET, LOCK, torch.cuda.device(device):
        if count() >= MOST_GRAPHS:
            release()
        pool = _pools.setdefault(cards.index_of(device), _pool_on(device) or _Pool(device))
        graph, reserved = Graph(pool, inputs, constants), torch.cuda.memory_reserved(device)
        pool.graphs.append(graph)
        try:
            with _on_the_side(device), _capturing(graph.captured, pool):
                graph.outputs = call()
        except BaseException as error:
            _recover(pool, error)
            raise
        pool.bytes += max(torch.cuda.memory_reserved(device) - reserved, 0) + sum(x.nbytes for x in inputs)
        return graph


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Pause Python's garbage collector.

    It runs anybody's finalizers, and a finalizer that destroys a graph would break a capture.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _pool_on(device: torch.device) -> _Pool | None:
    return _pools.get(cards.index_of(device)) if _pools and device.type == "cuda" else None


@functools.cache
def _side_stream(index: int) -> "torch.cuda.Stream":
    return torch.cuda.Stream(index)


@contextlib.contextmanager
def _on_the_side(device: torch.device) -> Iterator[None]:
    """Switch to a side stream, since the default stream cannot be captured."""
    main, side = torch.cuda.current_stream(device), _side_stream(cards.index_of(device))
    side.wait_stream(main)
    with torch.cuda.stream(side):
        # cuBLAS makes a stream's workspaces at its first product. Made during a capture, they would pin the pool.
        square = torch.zeros(16, 16, dtype=torch.float16, device=device)
        torch_compat.LINEAR(square @ square, square, square[0])
        yield
    main.wait_stream(side)


@contextlib.contextmanager
def _capturing(captured: "torch.cuda.CUDAGraph", pool: _Pool) -> Iterator[None]:
    """Capture the calls in this context.

    `torch.cuda.graph` would empty torch's cache each time, and leave the stream switched after a failure.
    """
    caches_casts = torch.is_autocast_cache_enabled()
    with without_collector():
        try:
            torch.set_autocast_cache_enabled(False)  # a cached cast would be freed under the graph
            with torch.inference_mode(False):  # the generator makes tensors here, and writes to them at each capture
                captured.capture_begin(pool=pool.handle, capture_error_mode="thread_local")
            yield
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
            if torch.cuda.is_current_stream_capturing():
                _end(captured, pool)


def _end(captured: "torch.cuda.CUDAGraph", pool: _Pool) -> None:
    try:
        captured.capture_end()
    except RuntimeError as error:
        if "during capture" in str(error):  # CUDA refused to end it, and most versions of torch stop short there
            with contextlib.suppress(RuntimeError):
                torch_compat.stop_allocating_to(cards.index_of(pool.device), pool.handle)
        raise


def _recover(pool: _Pool, error: BaseException | None) -> None:
    """Repair torch after a broken capture. It may count the pool as in use, and refuse to draw random numbers."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)  # they hold tensors in the pool
        error = error.__context__
    release(pool.device)
    if torch_compat.has_idle_memory(pool.handle):
        torch_compat.release_pool(cards.index_of(pool.device), pool.handle)
    captured = torch.cuda.CUDAGraph()
    with _on_the_side(pool.device), _capturing(captured, _Pool(pool.device)):  # its end resets the generator
        torch.zeros(1, device=pool.device)
    captured.reset()
    torch.cuda.empty_cache()
