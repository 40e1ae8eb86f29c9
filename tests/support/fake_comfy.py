"""A stand-in for the parts of ComfyUI that the nodes use, as its version 0.45 behaves, around small real models."""

import asyncio
import contextlib
import importlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

import lib_patch
from support import models, upscalers

CPU = torch.device("cpu")


class InterruptProcessingException(BaseException):
    pass


class Patcher:
    def __init__(self, model):
        self.model, self.load_device, self.wrappers, self.object_patches = model, CPU, {}, {}

    def clone(self):
        other = Patcher(self.model)
        other.wrappers = dict(self.wrappers)
        return other

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = wrapper

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def get_wrappers(self, kind, key):
        return [self.wrappers[kind, key]] if (kind, key) in self.wrappers else []

    def is_dynamic(self):
        return False


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (models.vae(part)[0] for part in ("Encoder", "Decoder"))

    def encode(self, x):
        return self.encoder(x)[:, :4]

    def decode(self, z):
        return self.decoder(z)


class Upscaler:
    """As spandrel's descriptor, with the patcher that ComfyUI's loader gives it. Only the patcher may move it."""

    def __init__(self, model=None, scale=3, channels=3):
        self.model, self.scale, self.input_channels = model or upscalers.Upscaler("Compact 3x"), scale, channels
        self.patcher = Patcher(self.model)

    def __call__(self, x):
        return self.model(x)


def _classes(management):
    """They are new for each test, as FastNorm wraps their methods."""

    class VAE:
        latent_dim, output_channels, device, disable_offload = 2, 3, CPU, False

        def __init__(self, model=None):
            self.first_stage_model = model or Autoencoder()
            self.patcher = Patcher(self.first_stage_model)
            self.memory_used_decode = self.memory_used_encode = lambda shape, dtype: 4e9

        def clone(self):
            return VAE(self.first_stage_model)

        def decode(self, samples):
            management.load_models_gpu([self.patcher], self.memory_used_decode(samples.shape, samples.dtype))
            try:
                return torch.cat([*map(self.first_stage_model.decode, samples.split(1))]).movedim(1, -1)
            except torch.cuda.OutOfMemoryError:
                return self.decode_tiled_(samples).movedim(1, -1)

        def decode_tiled(self, samples):
            return self.decode_tiled_(samples).movedim(1, -1)

        def decode_tiled_(self, samples):
            return torch.cat([*map(self.first_stage_model.decode, samples.chunk(2, 3))], 3)

        def encode(self, pixels):
            return self.first_stage_model.encode(pixels.movedim(-1, 1))

        encode_tiled = encode

    class ImageUpscaleWithModel:
        @classmethod
        def execute(cls, upscale_model, image):
            management.load_models_gpu([upscale_model.patcher], memory_required=1, force_full_load=True)
            return (upscale_model(image.movedim(-1, 1)).movedim(1, -1),)

        upscale = execute

    return VAE, ImageUpscaleWithModel


class Host:
    def __init__(self, folder):
        self.settings, self.bar, self.is_interrupted = folder / "default/comfy.settings.json", [], False
        self.settings.parent.mkdir()
        self.management = mock.Mock(InterruptProcessingException=InterruptProcessingException, in_training=False)
        self.management.throw_exception_if_processing_interrupted = self._check
        self.management.intermediate_device.return_value = CPU
        self.management.intermediate_dtype.return_value = torch.float32
        self.VAE, self.Upscale = _classes(self.management)
        self.server = mock.Mock(app=SimpleNamespace(middlewares=[]))
        self.server.prompt_queue.currently_running = {}
        self.helpers = SimpleNamespace(prepare_model_patcher=self._prepare)
        utils = SimpleNamespace(ProgressBar=self._progress_bar)
        self.modules = {
            "aiohttp": mock.Mock(web=mock.Mock(middleware=lambda function: function, json_response=dict)),
            "comfy": mock.Mock(model_management=self.management, utils=utils, sampler_helpers=self.helpers),
            "comfy.sd": SimpleNamespace(VAE=self.VAE),
            "comfy.patcher_extension": mock.Mock(
                get_wrappers_with_key=lambda kind, key, options: options.get((kind, key)),
                get_all_wrappers=lambda kind, options: [each for key, each in options.items() if key[0] is kind],
                add_wrapper_with_key=lambda kind, key, wrapper, options: options.update({(kind, key): wrapper}),
            ),
            "comfy_api.latest": SimpleNamespace(io=SimpleNamespace(NodeOutput=lambda *results: results)),
            "comfy_extras.nodes_upscale_model": SimpleNamespace(ImageUpscaleWithModel=self.Upscale),
            "folder_paths": SimpleNamespace(get_user_directory=lambda: str(folder)),
            "nodes": SimpleNamespace(NODE_CLASS_MAPPINGS={"ImageUpscaleWithModel": self.Upscale}),
            "server": SimpleNamespace(PromptServer=SimpleNamespace(instance=self.server)),
        }

    def _check(self):
        if self.is_interrupted:
            raise InterruptProcessingException

    def _progress_bar(self, _):
        bar = SimpleNamespace(current=0)
        bar.update_absolute = lambda value: (self.bar.append(value), setattr(bar, "current", value))
        return bar

    @staticmethod
    def _prepare(model, conds, model_options):
        model_options["transformer_options"].update(model.wrappers)

    def start(self):
        self.nodes = importlib.import_module("lib_patch.comfy.nodes").NODE_CLASS_MAPPINGS
        self.begin_run()

    def node(self, name, **inputs):
        """Run one of our nodes, whose id is 1."""
        node = self.nodes[name]()
        return getattr(node, node.FUNCTION)(**inputs, node="1")[0]

    def begin_run(self, workflow="first", nodes=("1",)):
        extra_data = {"extra_pnginfo": {"workflow": {"id": workflow}}}
        self.server.add_on_prompt_handler.call_args.args[0]({"prompt": dict.fromkeys(nodes), "extra_data": extra_data})
        self.server.prompt_queue.currently_running[0] = 0, "", {}, extra_data, [], {}

    def line(self, workflow="first"):
        answer = self.server.routes.get.return_value.call_args.args[0]
        return asyncio.run(answer(SimpleNamespace(query={"workflow": workflow}))).get("1")

    def turn(self, is_on):
        async def save(_):
            self.settings.write_text(json.dumps({"FastNorm.EveryWorkflow": is_on}))

        request = SimpleNamespace(method="POST", path="/api/settings/FastNorm.EveryWorkflow")
        asyncio.run(self.server.app.middlewares[0](request, save))

    def sample(self, patcher, sampler, patches=()):
        """Return `sampler()`, inside the wrapper that the MODEL or the switch has added, if any."""
        self.helpers.prepare_model_patcher(patcher, {}, options := {"transformer_options": {}})
        guider = SimpleNamespace(model_patcher=patcher, loaded_models=[])
        self.options = options["transformer_options"]
        for wrapper in [*self.options.values()]:
            self.options.update(patches)
            return wrapper(
                lambda *_: sampler(), guider, torch.ones(21), {"model_options": options}, None, torch.zeros(1, 4, 8, 8)
            )
        return sampler()


@contextlib.contextmanager
def installed(monkeypatch, folder):
    host = Host(folder)
    for name, module in host.modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    try:
        with torch.inference_mode():
            yield host
    finally:
        vars(lib_patch).pop("comfy", None)
        for name in [name for name in sys.modules if name.startswith("lib_patch.comfy")]:
            del sys.modules[name]
