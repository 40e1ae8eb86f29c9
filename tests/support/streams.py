"""Streams, events and graphs for the counting and the simulated GPU, under the names that `torch.cuda` has for them.

A broken capture leaves behind all that it does in torch 2.1 to 2.7: an allocator that still serves the pool and refuses
to empty its cache, a pool that counts as in use, and a generator that refuses to draw.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import threading
import time
from types import SimpleNamespace

import torch

state = SimpleNamespace(card=None, capturing_thread=None, captures=0, slowness=1.0, tidies_up=False)
"""`slowness` is the card's time as a multiple of the host's. `tidies_up` is for the newest torch's behaviour."""
_users, _served, _numbers = collections.Counter(), set(), itertools.count(1)  # the first two are of pools
_streams = {}
_FUNCTIONS = {  # of the card's library, with the number of their arguments
    **{"current_stream": 1, "set_stream": 1, "mark": 1, "has_reached": 2, "finish": 2, "wait_for": 3},
    **{"begin_graph": 1, "end_graph": 0, "destroy_graph": 1, "replay_graph": 1, "idle_blocks": 1, "empty_pool": 1},
}


def install(library):
    state.card = SimpleNamespace()
    for name, arguments in _FUNCTIONS.items():
        setattr(state.card, name, ctypes.CFUNCTYPE(*[ctypes.c_long] * (1 + arguments))((name, library)))
    for name in ("captured_stream", "is_broken", "generator_is_captured"):
        setattr(state.card, name, ctypes.c_long.in_dll(library, name))
    default = Stream(handle=0)
    for thing in (Stream, Event, CUDAGraph, current_stream, stream, synchronize, empty_cache, memory_snapshot):
        setattr(torch.cuda, thing.__name__, thing)
    torch.cuda.default_stream = lambda *_: default
    torch.cuda.graph_pool_handle = lambda: (0, next(_numbers))
    torch.cuda.is_current_stream_capturing = lambda: current_stream().is_capturing()
    torch._C._cuda_getCurrentRawStream = functools.partial(state.card.current_stream)  # torch hashes it
    torch._C._cuda_endAllocateToPool = _stop_serving
    torch._C._cuda_releasePool = _release_pool


def _forbid(is_forbidden):
    if is_forbidden:
        state.card.is_broken.value = True
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _captures_here():
    return state.capturing_thread == threading.get_ident()


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, handle=None):
        handle = next(_numbers) if handle is None else handle
        _streams[handle] = self = super().__new__(cls, stream_id=handle, device_index=0, device_type=1)
        self.cuda_stream = handle
        return self

    def is_capturing(self):
        return self.cuda_stream == state.card.captured_stream.value

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        _forbid(self.is_capturing() or event.stream.is_capturing())
        state.card.wait_for(self.cuda_stream, event.stream.cuda_stream, event.mark)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, enable_timing=False, **_):
        self.stream, self.mark, self._is_timed = _streams[0], 0, enable_timing

    def record(self, stream=None):
        self.stream = stream or current_stream()
        self.mark, self._time = state.card.mark(self.stream.cuda_stream), time.perf_counter()

    def query(self):
        _forbid(_captures_here())
        return bool(state.card.has_reached(self.stream.cuda_stream, self.mark))

    def synchronize(self):
        _forbid(_captures_here() or self.stream.is_capturing())
        state.card.finish(self.stream.cuda_stream, self.mark)

    def elapsed_time(self, end):
        assert all(event._is_timed and event.query() for event in (self, end))
        return 1e3 * (end._time - self._time) * state.slowness


def current_stream(device=None):
    return _streams[state.card.current_stream(0)]


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    try:
        state.card.set_stream((chosen or before).cuda_stream)
        yield
    finally:
        state.card.set_stream(before.cuda_stream)


def synchronize(device=None):
    """From any thread, this breaks a capture."""
    for each in [*_streams.values()]:
        each.synchronize()


class CUDAGraph:
    _graph = _pool = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert self._pool is None, "a graph is captured once"
        assert current_stream().cuda_stream, "CUDA graphs must be captured on a non-default stream"
        self._pool, self._stream = pool or torch.cuda.graph_pool_handle(), current_stream()
        assert _users.get(self._pool) != 0, "a pool that was released cannot be used again"
        assert self._pool not in _served, "already recording to that pool"
        _users[self._pool] += 1
        _served.add(self._pool)
        state.card.begin_graph(self._pool[1])
        state.card.is_broken.value, state.card.generator_is_captured.value = False, True
        state.capturing_thread, state.card.captured_stream.value = threading.get_ident(), self._stream.cuda_stream
        state.captures += 1

    def capture_end(self):
        assert current_stream() is self._stream, "Capture must end on the same stream it began on."
        state.capturing_thread, state.card.captured_stream.value = None, -1
        graph, is_broken = state.card.end_graph(), state.card.is_broken.value
        if not is_broken or state.tidies_up:
            self._graph, state.card.generator_is_captured.value = graph, False
            _served.remove(self._pool)
        else:
            state.card.destroy_graph(graph)
        if is_broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        if not self._graph:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if not state.card.replay_graph(self._graph):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def reset(self):
        if self._graph:
            _forbid(_captures_here())
            state.card.destroy_graph(self._graph)
            self._graph = None
            _release_pool(0, self._pool)

    __del__ = reset


def _stop_serving(card, pool):
    if pool not in _served:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    _served.remove(pool)


def _release_pool(card, pool):
    assert _users[pool] > 0, "the pool was released twice"
    _users[pool] -= 1


def empty_cache():
    if _served:
        raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")
    for pool in [pool for pool, users in _users.items() if not users]:
        if not state.card.empty_pool(pool[1]):
            del _users[pool]


def memory_snapshot():
    """Only the pools' idle segments."""
    return [{"segment_pool_id": pool, "active_size": 0} for pool in _users if state.card.idle_blocks(pool[1])]
