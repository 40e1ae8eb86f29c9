"""What FastNorm knows of diffusers, PEFT and Accelerate.

The blocks of diffusers are built differently from ldm's, so this file also has a rule for each block, which hands the
block's layers to the shared code in `rules/`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import edits, known, layer_calls, layout_guard
from ..rules import epilogues, geglu, norm, resblock, transformer, upsample


class Diffusers(known.Family):
    hosts, packages = "diffusers@0.27-0.43", ("diffusers", "peft", "accelerate")
    modules = {  # noqa: RUF012
        **{name: f"diffusers.models.{name}" for name in ("resnet", "upsampling", "activations")},
        "tokens": "diffusers.models.transformers.transformer_2d",
    }
    models = r"diffusers.models.(unets.unet_2d\w*:UNet2D(Condition)?Model|autoencoders.vae:(En|De)coder)"
    vae_parts = r"diffusers\..*:(En|De)coderTiny"
    unets = r"diffusers.models.unets.unet_2d\w*:UNet2D(Condition)?Model"
    unet_blocks = r"diffusers.models.unets.unet_2d_blocks:\w*(Down|Mid|Up)Block2D\w*"
    replayable = (
        r"diffusers.models.(unets.unet_2d\w*|transformers.transformer_2d|attention(_processor)?|embeddings|resnet"
        r"|(up|down)sampling|activations|normalization|lora|modeling_outputs):.*|diffusers.utils.(outputs|peft_utils):.*"
        r"|diffusers.(models.modeling_utils|configuration_utils):(__getattr__|config)"
        r"|diffusers.utils.(import_utils:(is_torch_\w+|compare_versions)|torch_utils:(apply_freeu|fourier_filter))"
        r"|packaging.version:.*|peft.tuners.(tuners_utils|lora.layer):.*"
    )
    rows = """
diffusers block     23341ea614ffe121  resnet:ResnetBlock2D.forward  diffusers@0.27-0.32
diffusers block     15851d2b6fe2eafe  resnet:ResnetBlock2D.forward  diffusers@0.33-0.36
diffusers block     90f2ae454ba16725  resnet:ResnetBlock2D.forward  diffusers@0.37-0.43
diffusers upsampler 24a7b9f90d097f14  upsampling:Upsample2D.forward  diffusers@0.27-0.30
diffusers upsampler 8d326fb4c661a5ec  upsampling:Upsample2D.forward  diffusers@0.31-0.31
diffusers upsampler 7bc04856df04fb57  upsampling:Upsample2D.forward  diffusers@0.32-0.42
diffusers upsampler c1f11aed76c565c3  upsampling:Upsample2D.forward  diffusers@0.43-0.43
diffusers output    f29dffea968b61b6  tokens:Transformer2DModel._get_output_for_continuous_inputs  diffusers@0.28-0.43
diffusers GEGLU     4c68de9659397534  activations:GEGLU.forward  diffusers@0.27-0.27
diffusers GEGLU     d9c5783e75ff59e2  activations:GEGLU.forward  diffusers@0.28-0.43
diffusers GELU      8c65f5fc8805a84a  activations:GEGLU.gelu  diffusers@0.27-0.31
diffusers GELU      9526f9e80642fa47  activations:GEGLU.gelu  diffusers@0.32-0.42
diffusers GELU      bec66476b526f389  activations:GEGLU.gelu  diffusers@0.43-0.43
"""


def _block(block: Any, _: object, input_tensor: Tensor, temb: Tensor | None, *args: object, **kwargs: object) -> Any:
    if args or kwargs or not (edits.may_fuse(input_tensor) and _is_usual(block)):
        return NotImplemented
    if not norm.is_silu(block.nonlinearity) or block.nonlinearity.inplace:
        return NotImplemented
    if (block.time_emb_proj is None) != (temb is None):
        return NotImplemented

    def embed(_: Tensor) -> Tensor | None:
        if temb is None:
            return None
        return layer_calls.linear(block.time_emb_proj, temb if block.skip_time_act else functional.silu(temb))

    steps = block.norm1, block.conv1, block.norm2, block.dropout, block.conv2
    y = resblock.run(block, input_tensor, steps, block.conv_shortcut, embed)
    return y if block.output_scale_factor == 1 else y / block.output_scale_factor


def _is_usual(block: nn.Module) -> bool:
    kinds = ("default",) if block.time_emb_proj is not None else ("default", "group")
    return block.upsample is None and block.downsample is None and block.time_embedding_norm in kinds


def _geglu(module: nn.Module, _: object, hidden_states: Tensor, *args: object, **kwargs: object) -> Any:
    is_known = known.verified_digest(getattr(module.gelu, "__func__", None)) in known.of("diffusers GELU")
    return geglu.run(module, None, hidden_states) if is_known and not (args or kwargs) else NotImplemented


def _upsample(
    module: nn.Module,
    _: object,
    hidden_states: Tensor,
    output_size: Sequence[int] | int | None = None,
    *args: object,
    **kwargs: object,
) -> Any:
    is_usual = module.use_conv and module.interpolate and module.norm is None and not module.use_conv_transpose
    if args or kwargs or isinstance(output_size, int) or not is_usual:
        return NotImplemented
    return upsample.attempt(
        module, module.conv if module.name == "conv" else module.Conv2d_0, hidden_states, output_size
    )


def _output(module: Any, _: object, hidden_states: Tensor, residual: Tensor, *args: object, **kwargs: object) -> Any:
    """Keep a transformer's output channels-last.

    Stock leaves that layout here, and the next layers would each have to convert the picture again.
    """
    is_channels_last = layout_guard.is_channels_last(module) and residual.is_contiguous(
        memory_format=torch.channels_last
    )
    if not (is_channels_last and edits.may_fuse(hidden_states)):
        return NotImplemented
    if module.use_linear_projection:
        tokens = epilogues.run(module.proj_out, hidden_states, epilogues.add_to, transformer.to_tokens(residual))
        return transformer.to_image(tokens, residual)
    return epilogues.run(module.proj_out, transformer.to_image(hidden_states, residual), epilogues.add_to, residual)


resblock.rule("diffusers block", "ResnetBlock2D.forward", _block, _is_usual)
geglu.rule("diffusers GEGLU", "GEGLU.forward", _geglu)
upsample.rule("diffusers upsampler", "Upsample2D.forward", _upsample)
edits.override(
    "diffusers output", "Transformer2DModel._get_output_for_continuous_inputs", _output, needs=("fuse", "channels_last")
)
