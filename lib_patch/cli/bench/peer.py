"""Run one contender of peers.py as a program of its own, so that its peak memory holds nothing of the others'.

    peer.py convert|serve CONTENDER WORK FOLDER THREADS

A contender is named by its runtime, and then by its precision if that is not the runtime's own choice. The other
runtimes serve without torch. When the program serves, each line that it reads has it call the model, and answer with
the seconds and its peak in bytes.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

_SD15 = {"cross_attention_dim": 768, "attention_head_dim": 8}  # despite its name, that is the number of heads
_TWO_LEVELS = {
    "block_out_channels": (32, 64),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
}
_SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "attention_head_dim": (5, 10, 20),
    "transformer_layers_per_block": (1, 2, 10),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
}
_VAE = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
WORKS: dict[str, tuple[dict[str, Any], int]] = {  # diffusers' configuration, and the latent's side
    "step": (_SD15, 64),
    "decode": (_VAE | {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}, 64),
    "sdxl": (_SDXL, 128),
    "upscale": ({"num_blocks": 23}, 376),  # spandrel's, and the picture's
    "tiny upscale": ({"num_blocks": 1, "num_filters": 16}, 12),
    "tiny step": (_SD15 | _TWO_LEVELS, 8),
    "tiny decode": (_VAE | {"block_out_channels": (32,) * 4}, 4),
    "tiny sdxl": (_SD15 | _TWO_LEVELS | {"use_linear_projection": True}, 8),
}
Runner = Callable[[], Any]


def draw_inputs(work: str, side: int) -> dict[str, Any]:
    """Return seeded inputs for the model. A UNet's step is one picture with classifier-free guidance."""
    rng, width = np.random.default_rng(0), WORKS[work][0].get("cross_attention_dim")
    if work.endswith("upscale"):
        return {"latent": rng.random((1, 3, side, side), np.float32)}
    latent = rng.standard_normal((2 if width else 1, 4, side, side), np.float32)
    if not width:
        return {"latent": latent}
    return {
        "latent": latent,
        "time": np.full(2, 500, np.float32),
        "text": rng.standard_normal((2, 77, width), np.float32),
    }


def build(work: str, dtype: "torch.dtype") -> "torch.nn.Module":
    """Build the model.

    Each weight is drawn in float32 and cast at once, so that the peak is not that of a float32 model.
    """
    import torch

    from lib_patch.cli.bench import libraries

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model: Any
    with torch.device("meta"):
        model = libraries.esrgan()(**WORKS[work][0]) if work.endswith("upscale") else _from_diffusers(work)
    for layer in model.modules():
        if hasattr(layer, "reset_parameters"):
            layer.to_empty(device="cpu").reset_parameters()
            layer.to(dtype)
    return model.eval().requires_grad_(False)


def _from_diffusers(work: str) -> "torch.nn.Module":
    import torch
    from diffusers import AutoencoderKL, UNet2DConditionModel

    class FromTensors(torch.nn.Module):
        def forward(self, *inputs: "torch.Tensor") -> "torch.Tensor":
            model: Any = self.model
            return (model.decode if decodes else model)(*inputs, return_dict=False)[0]

    decodes, whole = work.endswith("decode"), FromTensors()
    whole.model = (AutoencoderKL if decodes else UNet2DConditionModel)(**WORKS[work][0])
    return whole


def _as_multi_head_attention(graph: Any, heads: int, *operands: Any) -> Any:
    """Export attention as ONNX Runtime's fused operator, as its own optimiser would.

    That operator takes the heads joined.
    """
    import torch

    def reshaped(x: Any, *shape: int) -> Any:
        return graph.op("Reshape", x, graph.op("Constant", value_t=torch.tensor(shape)))

    def swapped(x: Any) -> Any:
        return graph.op("Transpose", x, perm_i=(0, 2, 1, 3))

    joined = [reshaped(swapped(x), 0, 0, -1) for x in operands[:3]]
    y = graph.op("com.microsoft::MultiHeadAttention", *joined, num_heads_i=heads)
    return swapped(reshaped(y.setType(operands[0].type().with_sizes([None] * 3)), 0, 0, heads, -1))


def convert(runtime: str, work: str, folder: Path) -> None:
    """Save the model in the runtime's format. It is traced on a small latent, whose sides are fixed at loading."""
    import torch

    model, inputs = build(work, torch.float32), draw_inputs(work, 8)
    example = tuple(map(torch.from_numpy, inputs.values()))
    if runtime == "openvino":
        import openvino

        converted = openvino.convert_model(model, example_input=example)
        openvino.save_model(converted, folder / "model.xml", compress_to_fp16=False)
        return
    heads = WORKS[work][0].get("attention_head_dim", 1)
    torch.onnx.register_custom_op_symbolic(
        "aten::scaled_dot_product_attention", lambda graph, *rest: _as_multi_head_attention(graph, heads, *rest), 17
    )
    options: Any = {"input_names": [*inputs], "dynamic_axes": {"latent": {2: "side", 3: "side"}}, "dynamo": False}
    torch.onnx.export(model, example, str(folder / "model.onnx"), opset_version=17, **options)


def _load(contender: str, work: str, folder: Path, threads: int) -> Runner:
    """Return a function that calls the model. The other runtimes get fixed shapes, which is their best case."""
    inputs, (runtime, _, precision) = draw_inputs(work, WORKS[work][1]), contender.partition("-")
    if runtime == "openvino":
        import openvino

        graph = (core := openvino.Core()).read_model(folder / "model.xml")
        graph.reshape({index: [*x.shape] for index, x in enumerate(inputs.values())})
        hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        hints |= {"INFERENCE_PRECISION_HINT": "f32"} if precision else {}
        compiled = core.compile_model(graph, "CPU", hints)
        return lambda: compiled([*inputs.values()])[0]
    if runtime == "onnxruntime":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_free_dimension_override_by_name("side", WORKS[work][1])
        session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        return lambda: session.run(None, inputs)[0]
    import torch

    torch.set_num_threads(threads)
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    model = build(work, dtype)
    tensors = [torch.from_numpy(x).to(dtype) for x in inputs.values()]
    if runtime == "tiles":
        return lambda: _in_tiles(model, tensors[0]).numpy()
    if runtime == "fastnorm":
        import lib_patch

        lib_patch.apply(model, low_memory=work.endswith("upscale") or None)
    elif dtype == torch.bfloat16:
        model.to(memory_format=torch.channels_last)
    return lambda: model(*tensors).float().numpy()


def _in_tiles(model: "torch.nn.Module", x: "torch.Tensor") -> "torch.Tensor":
    """Upscale in A1111's tiles of 192 pixels, which overlap by at least 8. The cost of blending is left out."""
    side, y = x.shape[2], x.new_empty(1, 3, 4 * x.shape[2], 4 * x.shape[3])
    starts = np.linspace(0, max(side - 192, 0), -((8 - side) // 184)).astype(int)
    for top, left in itertools.product(starts, starts):
        y[..., 4 * top : 4 * (top + 192), 4 * left : 4 * (left + 192)] = model(
            x[..., top : top + 192, left : left + 192]
        )
    return y


def _peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def serve(contender: str, work: str, folder: Path, threads: int) -> None:
    run = _load(contender, work, folder, threads)
    for _ in sys.stdin:
        start = time.perf_counter()
        y = run()
        seconds = time.perf_counter() - start
        np.save(folder / "result.npy", y)
        print(json.dumps([seconds, _peak_bytes()]), flush=True)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[3])  # in place of this folder, whose files would hide libraries
    task, contender, work, folder, threads = sys.argv[1:]
    if task == "convert":
        convert(contender.partition("-")[0], work, Path(folder))
    else:
        serve(contender, work, Path(folder), int(threads))
