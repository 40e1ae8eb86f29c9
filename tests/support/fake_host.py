"""A stand-in for the parts of A1111's `modules` that the extension uses, around real ldm models."""

import contextlib
import runpy
import sys
import threading
import time
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from torch import nn

from support import ROOT, models

STATUS, PANEL = "/fastnorm/v1/status", "/fastnorm/panel"


class OptionInfo(SimpleNamespace):
    def __init__(self, default, label, component=None, component_args=None, **rest):
        super().__init__(default=default, label=label, component=component, component_args=component_args, **rest)

    def info(self, hint):
        self.hint = hint
        return self


class Options(SimpleNamespace):
    def set(self, key, value):
        self.data[key] = value


class State:
    job, interrupted, skipped, time_start, textinfo = "", False, False, None, None
    job_no = sampling_step = sampling_steps = 0

    def begin(self, job):
        self.job, self.interrupted, self.skipped, self.time_start = job, False, False, object()

    def end(self):
        self.job = ""


class Host:
    def __init__(self):
        self.callbacks = defaultdict(list)
        self.flags = SimpleNamespace(force_fp16=False, no_half=False, precision="autocast", api_auth=None)
        vars(self.flags).update(fastnorm_added_its_flag=True, no_prompt_history=False)
        self.options, self.labels = {}, {}
        self.devices = SimpleNamespace(device=torch.device("cpu"), force_fp16=False, fp8=False, autocast=mock.Mock())
        self.devices.cond_cast_unet = mock.Mock()
        vars(self.devices).update(without_autocast=contextlib.nullcontext, torch_gc=mock.Mock())
        self.model_data = SimpleNamespace(sd_model=None, loaded_sd_models=[])
        self.queue_lock = threading.Lock()
        self.shared = SimpleNamespace(
            cmd_opts=self.flags,
            opts=Options(data=self.options, add_option=self.labels.__setitem__, save=mock.Mock()),
            config_filename="config.json",
            OptionInfo=OptionInfo,
            state=State(),
            total_tqdm=mock.Mock(),
            sd_model=None,
        )
        events = ("ui_settings", "model_loaded", "app_started", "script_unloaded", "infotext_pasted", "before_ui")
        self.modules = SimpleNamespace(
            script_callbacks=SimpleNamespace(**{f"on_{event}": self.callbacks[event].append for event in events}),
            scripts=SimpleNamespace(Script=object, AlwaysVisible=object(), ScriptRunner=object, scripts_data=[]),
            shared=self.shared,
            devices=self.devices,
            sd_models=SimpleNamespace(model_data=self.model_data, reload_model_weights=mock.Mock()),
            modelloader=SimpleNamespace(load_spandrel_model=lambda model, device: SimpleNamespace(model=model)),
            call_queue=SimpleNamespace(queue_lock=self.queue_lock),
            initialize_util=SimpleNamespace(get_gradio_auth_creds=list),
            processing=SimpleNamespace(StableDiffusionProcessingTxt2Img=mock.Mock, process_images=self.make_picture),
        )

    def fire(self, event, *arguments):
        for callback in self.callbacks[event]:
            callback(*arguments)

    def load_scripts(self):
        for callbacks in self.callbacks.values():
            callbacks.clear()
        script = runpy.run_path(str(ROOT / "scripts/fastnorm.py")).get("FastNormScript")
        self.script, app = script and script(), FastAPI()
        self.fire("before_ui")
        self.fire("ui_settings")
        self.fire("app_started", "the UI", app)
        self.client = TestClient(app)

    def load_model(self, vae=None, name="model.safetensors"):
        self.unet, self.vae = models.unet()[0], vae or models.vae("Decoder")[0]
        self.model_data.sd_model = self.shared.sd_model = model = nn.Module()
        model.model = SimpleNamespace(diffusion_model=self.unet)
        model.first_stage_model = nn.ModuleDict({"decoder": self.vae})
        model.sd_checkpoint_info = SimpleNamespace(filename=f"models/{name}")
        self.options["sd_model_checkpoint"] = f"{name} [0123456789]"
        self.fire("model_loaded", model)

    def generate(self, latent=None, **overrides):
        """It decodes only if it is given a latent. `overrides` are as the API's `override_settings`."""
        with self.job():
            return self.process_images(self.request(**overrides), latent)

    @staticmethod
    def request(**overrides):
        return SimpleNamespace(
            extra_generation_params={}, override_settings=overrides, override_settings_restore_afterwards=True
        )

    @contextlib.contextmanager
    def job(self):
        self.shared.state.begin("txt2img")
        try:
            yield
        finally:
            self.shared.state.end()

    def process_images(self, request, latent=None, meanwhile=lambda: None):
        self.script.before_process(request)
        stored = {key: self.options[key] for key in request.override_settings if key in self.options}
        with contextlib.ExitStack() as cleanup, torch.no_grad():
            if request.override_settings_restore_afterwards:
                cleanup.callback(self.options.update, stored)
            for key, value in request.override_settings.items():
                self.shared.opts.set(key, value)
            self.script.process(request)
            self.script.process_batch(request)
            meanwhile()
            self.picture = None if latent is None else self.vae(latent)
            self.script.postprocess_batch(request, images=self.picture, batch_number=0)
        return {key: value for key, value in request.extra_generation_params.items() if value is not None}

    @torch.no_grad()
    def make_picture(self, request):
        assert self.queue_lock.locked()
        assert self.flags.no_prompt_history
        latent = torch.randn(2, 4, request.height // 16, request.width // 16)
        self.picture = self.vae(self.unet(latent, torch.ones(2), context=torch.randn(2, 5, 16))[:1])

    def status(self):
        return self.client.get(STATUS).json()

    def panel(self):
        return self.client.get(f"{PANEL}/state").json()

    def wait_for(self, *phases):
        deadline = time.monotonic() + 300
        while (measurement := self.panel()["measurement"])["phase"] not in phases:
            assert time.monotonic() < deadline, measurement
            time.sleep(0.05)
        return measurement


@contextlib.contextmanager
def installed(monkeypatch):
    """With a mock for gradio, unless the real one is imported."""
    for file in ("openaimodel", "model"):  # the host imports ldm before any script
        models.library("ldm", f"diffusionmodules.{file}")
    host = Host()
    monkeypatch.setattr(torch, "layer_norm", lambda x, *rest, stock=torch.layer_norm: stock(x.float(), *rest))  # 2.1
    upscaler = SimpleNamespace(Upscaler=type("Upscaler", (), {"__init__": lambda *_: None}), UpscalerData=lambda *a: a)
    stand_ins = {"modules": host.modules, "modules.upscaler": upscaler, "modules.sd_models": host.modules.sd_models}
    for name, module in (stand_ins | {"gradio": sys.modules.get("gradio", mock.Mock())}).items():
        monkeypatch.setitem(sys.modules, name, module)
    try:
        yield host
    finally:
        host.fire("script_unloaded")
        for name in [name for name in sys.modules if name.startswith("lib_patch.webui")]:
            del sys.modules[name]
        vars(sys.modules["lib_patch"]).pop("webui", None)
