"""A card that computes nothing.

Its tensors really have the device "cuda", so autocast, the dispatcher and FastNorm's CUDA branch run as on a real one.
"""

import ctypes
import functools
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from lib_patch.patching.replay import pace
from lib_patch.runtime.cuda import driver, self_check

from .. import device, streams

_BY_SHAPE = (
    "_scaled_dot_product_efficient_attention addcmul_ amax div_.Tensor exp_ log_ logaddexp mul_.Tensor rsqrt sigmoid "
    "silu_ sub.Tensor sub_.Tensor sum.dim_IntList var_mean.correction pow.Tensor_Scalar linalg_vector_norm clamp "
    "clamp_ clamp_min div.Tensor mean.dim index.Tensor index_put_ _upsample_nearest_exact2d leaky_relu leaky_relu_ "
    "index_select replication_pad3d reflection_pad3d replication_pad2d reflection_pad2d "
    "upsample_nearest3d sqrt mish mish_ tanh relu relu_ normal_ gather flip"
)
_zeros = set()
"""The memory that has been zeroed. All other is taken to hold something."""
_library = torch.library.Library("aten", "IMPL")


def install():
    """Return its counters, each with a `value`: `launches`, and the bytes `used` and their `peak`."""
    library = device.plug_in([Path(__file__).with_name("card.cpp")], "Counting RTX", 89)
    driver.LIBRARY, self_check.require_pass = library._name, lambda *_, **__: None
    device.answer(
        mem_get_info=(2**40,) * 2, memory_stats={"active_bytes.all.current": 0, "reserved_bytes.all.current": 0}
    )
    device.answer(memory_reserved=0)
    # To replay's `auto`, this card takes no time, and the host's time does not depend on other programs.
    streams.state.slowness, pace.time = 0.0, SimpleNamespace(perf_counter=time.thread_time)
    card = SimpleNamespace(**{name: ctypes.c_long.in_dll(library, name) for name in ("launches", "used", "peak")})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that kernels are overridden
        for name in _BY_SHAPE.split():
            _library.impl(name, device.as_torchs(functools.partial(_by_shape, card, name)), "CUDA")
        _library.impl("zero_", functools.partial(_zero, card), "CUDA")
        _library.impl("_foreach_norm.Scalar", functools.partial(_norms, card), "CUDA")
        _library.impl("equal", lambda *_: True, "CUDA")
        _library.impl("any", lambda x: torch.tensor(StorageWeakRef(x.untyped_storage()) not in _zeros), "CUDA")
    return card


def _norms(card, tensors, *_, **__):
    """They are all 1, and they are counted with the launches that would join them and bring them to the host."""
    card.launches.value += 4
    return [torch.ones(()) for _ in tensors]


def _zero(card, x):
    card.launches.value += 1
    if x.nbytes == x.untyped_storage().nbytes():
        _zeros.add(StorageWeakRef(x.untyped_storage()))
    return x


def _by_shape(card, name, *args, **kwargs):
    """One launch, whose results have the forms that the meta device gives."""

    def moved(place, things):
        return tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device=place), things)

    card.launches.value += 1
    packet, _, overload = name.partition(".")
    if packet.endswith("_"):
        return args[0]
    return moved(
        "cuda", getattr(getattr(torch.ops.aten, packet), overload or "default")(*moved("meta", args), **kwargs)
    )
