"""Recognise other people's code: a function by its formula, and a model by its class."""

import ast
import hashlib
import inspect
import linecache
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

from torch.nn import Dropout, Identity, Sequential, SiLU, functional

from ..runtime import torch_compat

LIBRARIES = ("ldm", "sgm")
UNET, VAE = "modules.diffusionmodules.openaimodel", "modules.diffusionmodules.model"
UTIL, ATTENTION = "modules.diffusionmodules.util", "modules.attention"
FORK_OPERATIONS = ("backend.operations", "ldm_patched.modules.ops")
"""Where Forge and reForge keep their subclasses of torch's layers, which cast the weights and then call torch."""

_TORCH_PACKAGES = ("torch.nn", "torch.nn.modules")
_NO_EFFECT = ("annotation", "returns", "type_comment", "kind", "decorator_list")
_verified: list[Any] = [None]
_formulas: dict[int, tuple[CodeType, str | None]] = {}  # by id, as a weak dictionary costs a Python call


def formula(function: Any) -> str | None:
    """A digest of the function's syntax tree. Comments, layout and annotations do not change it; all else does.

    A wrapper has its own, whatever `functools.wraps` says, unless it only turns gradients off.
    None if the running code has no source.
    """
    found = _formulas.get(id(function))
    if found is not None and found[0] is function.__code__:
        return found[1]
    if type(function) is not FunctionType:
        return None
    inner = torch_compat.under_inference_mode(function)  # as in Forge Neo's VAE
    return _remember(function, formula(inner) if inner else _digest(function.__code__))


def vouch(wrapper: Any, original: Any) -> None:
    """A host's adapter knows that this wrapper computes just what the original does."""
    _remember(wrapper, formula(original))


def _remember(function: Any, digest: str | None) -> str | None:
    weakref.finalize(function, _formulas.pop, id(function), None)
    _formulas[id(function)] = function.__code__, digest
    return digest


def _digest(code: CodeType) -> str | None:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    if code not in _code_in(compile(tree, code.co_filename, "exec", dont_inherit=True)):
        return None  # the file has changed since it was imported
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and code.co_firstlineno == _first_line(node):
            body = node.body[1:] if ast.get_docstring(node) else node.body
            return hashlib.sha256(repr(_spelled([node.args, *body])).encode()).hexdigest()[:16]
    return None


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _code_in(inner)


def _spelled(node: Any) -> Any:
    """Unlike `ast.dump`, the same in every version of Python."""
    if isinstance(node, list):
        return [*map(_spelled, node)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return type(node).__name__, [(name, _spelled(value)) for name, value in fields if name not in _NO_EFFECT]


def is_torchs(function: Any, name: str) -> bool:
    """Whether this is still the function that torch gave that name."""
    if type(function) is FunctionType:
        return function.__code__.co_name == name and function.__globals__.get("__package__") in _TORCH_PACKAGES
    return type(function) is BuiltinFunctionType and function.__name__ == name


def globals_of(function: Any) -> dict[str, Any]:
    """Of a function with a known formula, which may be inside a wrapper that has the same."""
    return getattr(function, "__wrapped__", function).__globals__


def uses_torchs(caller: Any, name: str) -> bool:
    """Whether `F.name`, as that function would look it up, is torch's."""
    return globals_of(caller).get("F", functional) is functional and is_torchs(getattr(functional, name), name)


def has_torchs_forward(cls: Any) -> bool:
    """For one of torch's layers. The name tells its forward from another layer's."""
    forward = cls.forward
    return is_torchs(forward, "forward") and forward.__qualname__[:-8] in (cls.__name__, cls.__base__.__name__)


def has_torchs_small_layers() -> bool:
    """Whether nobody has replaced the code of Sequential, SiLU, Dropout or Identity, which a fused block skips."""
    found = Sequential.forward, SiLU.forward, Dropout.forward, Identity.forward, functional.silu, functional.dropout
    if found != _verified[0]:
        if not all(map(has_torchs_forward, (Sequential, SiLU, Dropout, Identity))):
            return False
        if not (is_torchs(functional.silu, "silu") and is_torchs(functional.dropout, "dropout")):
            return False
        _verified[0] = found
    return True


def is_from_a_library(cls: type) -> bool:
    """Whether it is ldm's or sgm's own class."""
    return cls.__module__.partition(".")[0] in LIBRARIES


_HOMES = (*LIBRARIES, "ldm_patched.ldm")
_MODELS = {
    *((f"{home}.{UNET}", "UNetModel") for home in _HOMES),
    *((f"{home}.{VAE}", name) for home in _HOMES for name in ("Encoder", "Decoder")),
    ("backend.nn.unet", "IntegratedUNet2DConditionModel"),
    *(("backend.nn.vae", name) for name in ("Encoder", "Decoder")),
    ("diffusers.models.unets.unet_2d", "UNet2DModel"),
    ("diffusers.models.unets.unet_2d_condition", "UNet2DConditionModel"),
    *(("diffusers.models.autoencoders.vae", name) for name in ("Encoder", "Decoder")),
}
_UPSCALERS = ("RRDBNet", "SRVGGNetCompact")  # ESRGAN and Real-ESRGAN. Many others call `.view` on their activations.


def suits_either_layout(cls: type) -> bool:
    """Whether models of this class are known to give the same picture channels-last. A subclass may not."""
    home, name = cls.__module__, cls.__name__
    return (home, name) in _MODELS or (home.startswith("spandrel.") and name in _UPSCALERS)
