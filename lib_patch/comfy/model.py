"""Patch a UNet and its ControlNets in ComfyUI, for the length of one sampling.

All copies of a MODEL share one set of modules. So FastNorm leaves nothing on the modules between samplings, and a
workflow that does not ask for FastNorm gets stock's bits.
"""

import functools
from collections.abc import Callable
from typing import Any

from comfy import model_management, sampler_helpers
from comfy.patcher_extension import CallbacksMP, WrappersMP, add_wrapper_with_key, get_wrappers_with_key
from torch import Tensor, nn

from ..ops import channels_last
from ..ops.group_norm import GROUP_NORM
from ..patching import edits, known, replay, report, walk
from ..patching.families.comfy import ComfyUI
from ..runtime import notices, torch_compat
from ..runtime.undo import UndoLog
from . import half, paging
from .lines import Line
from .protocols import Executor, Guider, Patcher

_KEY = "fastnorm"
"""The key that tells FastNorm's wrapper and callback from those of other nodes."""
LEAST_WORK = 8 * 64 * 64
"""On a card, a sampling with fewer steps times latent pixels is over before it has earned the time of patching."""
_FEWEST_REPLAYED_STEPS = 10
"""Each sampling captures its own graphs, which takes its first four steps and costs the processor about ten."""


def with_wrapper(patcher: Patcher, show: Line) -> Patcher:
    """Return a copy of the MODEL that samples on FastNorm, or the MODEL itself if FastNorm does not know it."""
    if not _is_known(getattr(patcher.model, "diffusion_model", None)):
        show(f"FastNorm speeds up SD 1.5, SD 2 and SDXL. This model, {type(patcher.model).__name__}, is passed on.")
        return patcher
    show("")
    ours = patcher.clone()
    ours.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY)
    ours.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY, functools.partial(_sample, show))
    return ours


def wrap_samplers(log: UndoLog, show: Line) -> None:
    """Until the log is undone, add FastNorm's wrapper to the options of every sampling of a known model."""

    def prepare(
        original: Callable[..., object],
        model: Patcher,
        conds: object,
        model_options: dict[str, Any],
        *args: object,
        **kwargs: object,
    ) -> object:
        result = original(model, conds, model_options, *args, **kwargs)
        options, unet = model_options["transformer_options"], getattr(model.model, "diffusion_model", None)
        if _is_known(unet) and not get_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY, options):
            add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _KEY, functools.partial(_sample, show), options)
        return result

    log.wrap(sampler_helpers, "prepare_model_patcher", prepare)


def _is_known(model: object) -> bool:
    """Return whether FastNorm knows the model. Stable Video Diffusion has a known class, but with blocks for time."""
    is_known = isinstance(model, nn.Module) and known.family_of(edits.stock_class(model), "models")
    return bool(is_known) and not getattr(model, "use_temporal_resblocks", False)


def _sample(show: Line, executor: Executor, guider: Guider, *args: object, **kwargs: object) -> Tensor:
    """Run one sampling with its models patched. ComfyUI calls this around the sampler, once the weights are loaded."""
    log = UndoLog()
    try:
        with show.noting_errors("Last sampling"):
            reason = _try_to_patch(guider, args, log)
            y = executor(guider, *args, **kwargs)
        show(f"Last sampling: {f'not by FastNorm, as {reason}' if reason else _in_words(guider)}")
        return y
    finally:
        log.undo()


def _try_to_patch(guider: Guider, arguments: tuple[Any, ...], log: UndoLog) -> str | None:
    """Patch the sampling's models and return None, or else leave the models stock and return why."""
    try:
        sigmas, extra_args, _, noise, *_ = arguments
        options = extra_args["model_options"]["transformer_options"]
        if not (reason := patch_for_sampling(guider, noise, log, steps=len(sigmas) - 1, transformer_options=options)):
            half.use_where_possible(guider.model_patcher, options)
            return None
    except model_management.InterruptProcessingException:
        raise
    except Exception as error:
        reason = f"patching failed ({notices.one_line(error)})"
    log.undo()
    return reason


def _obstacle(patcher: Patcher) -> str | None:
    """Return why this sampling cannot gain, in words that can follow "as", or None."""
    unet, device = patcher.model.diffusion_model, patcher.load_device
    is_compiled = patcher.get_wrappers(WrappersMP.APPLY_MODEL, "torch.compile")
    if is_compiled or any(map(torch_compat.is_compiled, layers := edits.modules_of(unet))):
        return "the model is compiled"
    if not _is_known(unet):
        return "another node has replaced the UNet"
    if not any(known.kind_of(edits.stock_class(layer)) is nn.GroupNorm for layer in layers):
        return "its layers are of another node's own kind"
    if model_management.in_training:
        return "the model is being trained"
    if _is_streamed(patcher):
        return "some of its weights are offloaded, and the card waits for those"
    return None if device.type == "cpu" else GROUP_NORM.obstacle(device, patcher.model.get_dtype_inference())


def _is_streamed(patcher: Patcher) -> bool:
    """Return whether other streams bring offloaded weights while the card computes.

    Only a layer's own forward can ask for that.
    """
    return patcher.load_device.type != "cpu" and patcher.model.model_lowvram and model_management.NUM_STREAMS > 0


def patch_for_sampling(
    guider: Guider, noise: Tensor, log: UndoLog, *, steps: int, transformer_options: dict[str, Any]
) -> str | None:
    """Patch the guider's models until the log is undone. Return why not, if they cannot gain."""
    main = guider.model_patcher
    if reason := _obstacle(main):
        return reason
    device, dtype = main.load_device, main.model.get_dtype_inference()
    on_cpu = device.type == "cpu"
    replays = None if steps >= _FEWEST_REPLAYED_STEPS else False  # None leaves it to a timing of the first steps
    if not on_cpu and ComfyUI().is_patched(transformer_options, "transformer block"):
        return "another node patches its attention, so its steps cannot be replayed"
    if not on_cpu and steps * noise[:, 0].numel() < LEAST_WORK:
        return "it is too short to gain"
    models = {main: main.model.diffusion_model}
    models |= {each: each.model for each in guider.loaded_models if _is_known(each.model)}
    if main.is_dynamic():
        sizes = sum(each.model_size() for each in {main, *guider.loaded_models})
        if main.get_free_memory(device) < sizes + main.memory_required([2 * len(noise), *noise.shape[1:]]):
            return "ComfyUI pages its weights, which do not all fit on the card"
    for patcher, model in models.items():
        if edits.STATE in vars(model) or patcher.load_device != device or _is_streamed(patcher):
            continue  # a sampling inside another finds its model patched
        if patcher.is_dynamic():
            if model.dtype != dtype or not paging.pin(model, device, dtype, log):
                return "ComfyUI pages its weights, and cannot keep them on the card as they are used"
            # Loading another copy of the MODEL, as a node may in the middle of a sampling, changes the pages.
            patcher.add_callback_with_key(CallbacksMP.ON_DETACH, _KEY, lambda *_: log.undo())
            log.record(functools.partial(patcher.remove_callbacks_with_key, CallbacksMP.ON_DETACH, _KEY))
        options = edits.Options(fuse=True, pack=on_cpu, on_cpu=on_cpu, any_size=True, replay=replays)
        walk.patch(model, options, [model] if channels_last.pays_on(device, dtype) else [])
        log.record(functools.partial(walk.remove, model))
    return None


def _in_words(guider: Guider) -> str:
    """Return what FastNorm took in the sampling that has just ended, for the node's line."""
    unet = guider.model_patcher.model.diffusion_model
    if not walk.count_norms(unet):
        return "in part not by FastNorm, as ComfyUI loaded the model again"
    rows = report.coverage(unet)
    report.tell(rows)
    counts = {row["rule"]: f"{row['taken']} of {row['total']}" for row in rows}
    replayed = f". Replayed: {step}" if (step := replay.last_step(unet)) else ""
    return f"fused {counts.get('group norm')} norms and {counts.get('UNet block')} blocks{replayed}"
