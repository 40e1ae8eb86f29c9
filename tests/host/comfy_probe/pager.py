"""A stand-in for the native library behind dynamic VRAM, under ComfyUI's own code for that mode.

Before each step it evicts every weight that is not pinned, and fills the pages with NaN.
"""

import itertools
import weakref

import comfy_aimdo.torch
import torch
from comfy import memory_management, model_patcher, samplers, utils
from comfy_aimdo import model_vbar
from safetensors.torch import load_file

room = 10**6
"""How many layers' weights fit."""
_resident = weakref.WeakSet()
_signatures = itertools.count()


class _Pages:
    def __init__(self, size):
        self.size, self.memory, self.pins, self.signature = size, None, 0, None

    def fault(self):
        if self.memory is None:
            if len(_resident) >= room:
                return None
            self.memory = torch.empty(self.size, dtype=torch.uint8, device="cuda")
            self.signature = next(_signatures)
            _resident.add(self)
        self.pins += 1
        return self.signature

    def unpin(self):
        assert self.pins > 0
        self.pins -= 1


class _Model:
    alloc = _Pages

    def __init__(self, *_):
        self.prioritize = self.loaded_size = int

    def free_memory(self, _):
        evict()
        return 0


def pinned():
    return [pages for pages in _resident if pages.pins]


@torch.inference_mode()
def evict():
    for pages in [*_resident]:
        if not pages.pins:
            pages.memory.fill_(255)
            pages.memory = None
            _resident.remove(pages)


def install():
    model_vbar.ModelVBAR, model_vbar.vbar_fault, model_vbar.vbar_unpin = _Model, _Pages.fault, _Pages.unpin
    model_vbar.vbar_signature_compare = lambda first, second: first is not None and first == second
    model_vbar.vbars_analyze = lambda *_: sum(pages.size for pages in _resident)
    model_vbar.vbars_reset_watermark_limits, utils.load_safetensors = int, lambda file: (load_file(file), {})
    comfy_aimdo.torch.aimdo_to_tensor = lambda pages, _: pages.memory
    model_patcher.CoreModelPatcher, memory_management.aimdo_enabled = model_patcher.ModelPatcherDynamic, True
    step = samplers.CFGGuider.predict_noise
    samplers.CFGGuider.predict_noise = lambda *args: evict() or step(*args)
