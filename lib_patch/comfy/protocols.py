"""Types for the objects that ComfyUI hands to FastNorm. Each lists only the members that FastNorm uses."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn


class Patcher(Protocol):
    """ComfyUI's `ModelPatcher`, which holds a model, loads its weights and lists other nodes' changes to it.

    A workflow calls the patcher of a diffusion model a MODEL. VAEs, ControlNets and newer upscalers have patchers too.
    """

    model: Any
    load_device: torch.device
    object_patches: dict[str, object]

    def clone(self) -> "Patcher": ...
    def is_dynamic(self) -> bool: ...
    def model_size(self) -> int: ...
    def memory_required(self, input_shape: Sequence[int]) -> float: ...
    def get_free_memory(self, device: torch.device) -> float: ...
    def get_wrappers(self, wrapper_type: str, key: str) -> list[Callable[..., object]]: ...
    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: Callable[..., object]) -> None: ...
    def remove_wrappers_with_key(self, wrapper_type: str, key: str) -> None: ...
    def add_callback_with_key(self, call_type: str, key: str, callback: Callable[..., object]) -> None: ...
    def remove_callbacks_with_key(self, call_type: str, key: str) -> None: ...


class Guider(Protocol):
    """ComfyUI's `CFGGuider`, which runs one sampling."""

    model_patcher: Patcher
    loaded_models: list[Patcher]
    """The other models of this sampling, such as its ControlNets."""


class Executor(Protocol):
    """The first argument of a wrapper. Calling it runs the remaining wrappers, and then the wrapped method."""

    class_obj: object
    """The object whose method is wrapped."""

    def __call__(self, *args: object, **kwargs: object) -> Tensor: ...


class Upscaler(Protocol):
    """An UPSCALE_MODEL, which is spandrel's descriptor of a model."""

    model: nn.Module
    scale: int
    input_channels: int

    def __call__(self, pictures: Tensor, /) -> Tensor: ...
    def to(self, device: torch.device | str) -> object: ...
