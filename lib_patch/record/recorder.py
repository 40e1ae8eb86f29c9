"""See every call of torch that a model makes. One that we know extends the graph, and any other gets real values."""

import functools
import inspect
import threading
import traceback
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops import widening
from ..runtime import shortage, torch_compat
from . import bands, calls, frames, looks, views
from .evaluation import Outcome, evaluate
from .graph import Node, Options, Value
from .later import Buffer, Handle, Later, plain, unscaled
from .weights import PLAIN, Held, Keeper

_HANDLERS = {
    name: handler
    for handler, names in (calls.HANDLERS | frames.HANDLERS | views.HANDLERS).items()
    for name in names.split()
}
_BEGINNINGS = {*calls.BEGINNINGS, *frames.BEGINNINGS.values()}
_WRITES = {f"__{name}__" for name in "setitem iadd isub imul idiv itruediv ipow imod ifloordiv".split()}  # noqa: SIM905
_EXPORTS = {"numpy", "__array__", "__dlpack__", "untyped_storage", "storage"}
_ON_SCORES = {"einsum", "max", "amax", "maximum", "exp", "sum", "stack", "cat", "logsumexp", "softmax"}
"""Attention that keeps a running softmax makes these calls on its scores, which fp16 may not hold."""
_OURS = str(Path(torch.__file__).parent), str(Path(__file__).parent)


def run(call: Callable[[], Any], options: Options, outcome: Outcome) -> Any:
    """`call()`, recorded and then computed. No gradient may be wanted. `outcome` is filled in, also if it fails."""
    return _run(call, Recorder(options, outcome))


def run_local(call: Callable[[Tensor], Any], x: Tensor, options: Options) -> Any:
    """`call(x)`, or `NotLocal` before any work is done. A write to `x` is not passed on."""
    recorder = Recorder(options._replace(is_local=True), Outcome())
    inputs = [recorder.new(Value(x), looks.cast(x, x.dtype))]
    return _run(lambda: call(inputs.pop()), recorder)


def _run(call: Callable[[], Any], recorder: "Recorder") -> Any:
    try:
        with torch_compat.while_recording(True), recorder:
            results = [call()]
        return recorder.finish(results)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # or whoever keeps the error would keep the tensors
        raise
    finally:
        recorder.abandon()


class Recorder(TorchFunctionMode):
    DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def __init__(self, options: Options, outcome: Outcome) -> None:
        super().__init__()
        self.options, self._outcome, self._keeper = options, outcome, Keeper(options.lasting)
        self._laters: list[weakref.ref[Later]] = []
        self._taken: set[int] | None = None  # see `Buffer.fill`
        self._lock = threading.RLock()  # a hook may hand its tensor to another thread

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, name, is_own, in_place = _described(function)
        kwargs = kwargs or {}
        in_place, laters = in_place or kwargs.get("inplace"), _laters_in((*args, *kwargs.values()) if kwargs else args)
        if (laters or (name in _BEGINNINGS and not self.options.is_local)) and is_own and not torch.is_grad_enabled():
            for x in laters:
                if x.fastnorm_handle.buffer.recorder is not self:  # another thread's
                    break
            else:
                with self._lock:
                    y = self._record(name, function, args, kwargs, laters, in_place)
                if y is not NotImplemented:
                    return y
        if laters and self.options.is_local:
            raise bands.NotLocal(f"it has a step that FastNorm cannot run in strips ({name.strip('_')})")
        return self._as_usual(name, function, args, kwargs, laters, in_place)

    def _record(self, name: str, function: Any, args: Any, kwargs: Any, laters: list[Later], in_place: Any) -> Any:
        try:
            if in_place:
                return self._in_place(name, function, args, kwargs)
            y = _HANDLERS[name](self, function, *args, **kwargs) if name in _HANDLERS else NotImplemented
        except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError, RuntimeError) as error:
            if shortage.has_run_out(error):
                raise
            return NotImplemented  # arguments that the handler does not take. Torch says what is wrong, if anything
        if y is NotImplemented and name in _ON_SCORES and not kwargs.keys() & {"dtype", "out"}:
            return self._in_float32(name, function, args, kwargs, laters)
        return y

    def _in_place(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """The buffer gets a new node, which its views follow."""
        x, name = args[0], name.removesuffix("_")
        handler, (buffer, look, through) = _HANDLERS[name], x.fastnorm_handle
        if (through and not self._is_all_that_is_left(x)) or handler in views.HANDLERS:
            return NotImplemented
        if "inplace" not in kwargs:
            function = getattr(Tensor, name)
        y = handler(self, function, *args, **{key: value for key, value in kwargs.items() if key != "inplace"})
        if y is NotImplemented or y is x:
            return y
        result = y.fastnorm_handle
        if (result.look.shape, result.look.dtype) != (look.shape, look.dtype):
            return NotImplemented
        if through:
            x.fastnorm_handle = Handle(Buffer(result.node(), look, self), look)
            return x
        buffer.node = result.node()
        if buffer.real is not None:  # somebody may hold that, and must see the change
            self._compute([buffer.node])
            self._keeper.before_write(buffer.real)
            buffer.fill()
        return x

    def _is_all_that_is_left(self, view: Later) -> bool:
        """Of its buffer, from that one's start. Nobody else would see a write to it."""
        buffer, look, _ = view.fastnorm_handle
        holders = sum(later.fastnorm_handle.buffer is buffer for later in self._alive())
        return holders == 1 and buffer.real is None and not look.storage_offset()

    def _in_float32(self, name: str, function: Any, args: Any, kwargs: Any, laters: list[Later]) -> Any:
        """Compute a call on attention's scores now. The model sees fp16 results, whose values stay in float32."""
        handles = [x.fastnorm_handle for x in laters]
        others = [x for x in torch_compat.tree_flatten(args)[0] if type(x) in PLAIN]
        dtypes = {x.dtype for x in (*others, *(handle.look for handle in handles))}
        is_wide = any(handle.buffer.node.dtype is torch.float32 for handle in handles)
        if dtypes != {torch.float16} or not (is_wide or (name == "einsum" and len(laters) > 1)):
            return NotImplemented
        nodes: Any = {id(x): handle.node() for x, handle in zip(laters, handles, strict=True)}
        self._compute(nodes.values())

        def widened(x: Tensor) -> Tensor:
            return unscaled(nodes[id(x)], torch.float32) if type(x) is Later else x.float()

        def narrowed(y: Tensor) -> Tensor:
            return self.new(Value(y), looks.cast(y, torch.float16)) if y.is_floating_point() else y

        args, kwargs = torch_compat.tree_map_only(Tensor, widened, (args, kwargs))
        with torch_compat.without_autocast():
            return torch_compat.tree_map_only(Tensor, narrowed, function(*args, **kwargs))

    def _as_usual(self, name: str, function: Any, args: Any, kwargs: Any, laters: list[Later], in_place: Any) -> Any:
        written = [*args[:1], *kwargs.values()][:1] if in_place or name in _WRITES or name in _EXPORTS else []
        written += [kwargs["out"]] if "out" in kwargs else []
        if name not in _EXPORTS:  # a write may change the tensor's shape or memory too, so it gets the object itself
            for x in _laters_in([*written, *args[: name == "__set__"]]):
                if type(x) is Later:  # it may stand there twice
                    x.fastnorm_handle.buffer.recorder.release(x)
        given = args
        if laters:
            args, kwargs = plain((args, kwargs))
        for x in torch_compat.tree_flatten(plain(written))[0] if written else ():
            self._keeper.before_write(x, name not in _EXPORTS)
        y = widening.widened(function, *args, **kwargs) if name in widening.PRODUCTS else function(*args, **kwargs)
        if name in ("to", "cuda"):
            self._keeper.note_move(args[0], y)
        return given[0] if laters and args and y is args[0] else y

    def node(self, x: Any, axes: int = 0) -> Node:
        """A plain tensor gets leading axes up to that number, as in broadcasting."""
        if type(x) is Later:
            return x.fastnorm_handle.node()
        return self.snapshot(x[(None,) * (axes - x.dim())] if 0 < x.dim() < axes else x)

    def snapshot(self, x: Tensor) -> Value:
        """A copy, as the tensor's owner may change it before the graph runs."""
        is_last = self.options.channels_last and x.dim() == 4
        return Value(x.detach().clone(memory_format=torch.channels_last if is_last else torch.preserve_format))

    def hold(self, weight: Tensor | None) -> Held | None:
        return None if weight is None else self._keeper.hold(weight, self.options.packers.get(id(weight)))

    def new(self, node: Node, look: Tensor) -> Later:
        return self.later(Handle(Buffer(node, look, self), look))

    def later(self, handle: Handle) -> Later:
        later = Later.of(handle)
        self._laters.append(weakref.ref(later))
        return later

    def show(self, handle: Handle, is_asked: bool = True) -> Tensor:
        """Stock's tensor. Every view of one buffer shares its memory, as in stock."""
        with self._lock:
            buffer = handle.buffer
            if buffer.real is None:
                if buffer.node.inputs:
                    self._compute([buffer.node])
                if len(buffer.node.shape) in (4, 4 + is_asked):  # a video that is only kept is taken for a result
                    file = _asker() if is_asked else None
                    self._outcome.shown.append((buffer.node.size(), buffer.node.scale != 1, file))
                self._keeper.watch(buffer.fill(self._taken), buffer)
            return handle.real()

    def release(self, later: Later, is_asked: bool = True) -> None:
        with self._lock:
            later.become(self.show(later.fastnorm_handle, is_asked))

    def _alive(self) -> list[Later]:
        alive = [later for reference in self._laters if type(later := reference()) is Later]
        self._laters = [*map(weakref.ref, alive)]
        return alive

    def _compute(self, targets: Collection[Node], is_final: bool = False) -> None:
        if self.options.is_local:
            bands.require_local(targets, is_final)
        live = [later.fastnorm_handle.buffer.node for later in self._alive()]
        evaluate(targets, live, self.options, self._outcome, is_final)

    def finish(self, results: list[Any]) -> Any:
        """Compute all that somebody still holds. The list has the model's result, which this takes out."""
        with self._lock:
            wanted = [later.fastnorm_handle.buffer for later in self._alive()]
            for buffer in wanted:
                buffer.node.strides = buffer.look.stride()
            self._compute([buffer.node for buffer in wanted], is_final=True)
            before, self._taken = len(self._outcome.shown), set()
            y = plain(results.pop()) if type(results[0]) is Later else results.pop()
            del self._outcome.shown[before:]
            for later in self._alive():
                self.release(later, is_asked=False)
            return y

    def abandon(self) -> None:
        """After a failure, what was never computed becomes NaN that takes no memory."""
        with self._lock:
            for later in self._alive():
                handle = later.fastnorm_handle
                nothing = torch.full((), torch.nan, dtype=handle.look.dtype, device="cpu").expand(handle.look.shape)
                later.become(nothing if handle.buffer.real is None else handle.real())
            self._keeper = Keeper()


@functools.lru_cache(1024)
def _described(function: Any) -> tuple[Any, str, bool, bool]:
    """The function to call, its name, whether it is torch's own, and whether the name says that it works in place."""
    function = torch_compat.own_function(function)
    name = getattr(function, "__name__", "").partition(".")[0]
    if name == "__get__":
        name = getattr(function.__self__, "__name__", name)
    return function, name, torch_compat.is_own(function), name.endswith("_") and not name.endswith("__")


def _laters_in(things: Any) -> list[Later]:
    found = []
    for thing in things:
        if type(thing) is Later:
            found.append(thing)
        elif type(thing) in (list, tuple):
            found += _laters_in(thing)
    return found


def _asker() -> str | None:
    """The file of the code that has called torch."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame.f_code.co_filename if frame else None
