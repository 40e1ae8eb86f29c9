"""Each release's pickles load, and today's pickles name nothing of ours that could move."""

import io
import lzma
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from safetensors.torch import save
from torch import nn

from lib_patch import CLGroupNorm, apply, remove
from lib_patch.patching import edits
from lib_patch.patching.walk import count_norms
from support import models

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(scope="module", params=["878cd2d", "46f32cb", "3a498ff", "8844fa9"])
def stored(request):
    models.unet(), models.vae("Decoder")  # makes ldm importable
    return pickle.loads(lzma.decompress((Path(__file__).parent / f"releases/{request.param}.pickle.xz").read_bytes()))


def names_of_ours(thing):
    found = [argument for code, argument, _ in pickletools.genops(pickle.dumps(thing, 2)) if code.name == "GLOBAL"]
    return {name for name in found if name.startswith("lib_patch")}


@pytest.mark.parametrize("name", ["unet", "decoder", "small", "norm", "diffusers"])
def test_a_released_pickle(stored, name):
    if name not in stored:
        pytest.skip("that release had no rules for it")
    if name == "diffusers":
        pytest.importorskip("diffusers")
    pickled, saved, inputs, expected, report = stored[name]
    model = torch.load(io.BytesIO(saved), weights_only=False) if saved else pickle.loads(pickled)
    models.assert_same(pickle.loads(pickle.dumps(model))(*inputs), expected)
    models.assert_same(model(*inputs), expected)
    assert not any("_fastnorm" in vars(layer) for layer in model.modules())
    assert count_norms(model) == (report.norms if report else 1)
    assert not report or isinstance(report.rules, tuple)
    assert save(model.state_dict())
    assert names_of_ours(model) <= {"lib_patch CLGroupNorm", "lib_patch.patching.pickles revive"}
    models.assert_same(pickle.loads(pickle.dumps(model))(*inputs), expected)

    remove(model)
    models.assert_same(model(*inputs), expected)
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert count_norms(model) == (name in ("small", "norm"))
    assert names_of_ours(model) <= {"lib_patch CLGroupNorm"}


def test_its_options_and_functions_survive(stored):
    state = vars(pickle.loads(stored["decoder"][0]).mid.block_1.norm1)[edits.STATE]
    assert (state.options.backend, state.options.pack, state.rules) == ("naive", False, ("group norm",))
    assert stored["function"](torch.randn(1, 4, 3)).shape == (1, 4, 3)


def test_a_state_is_pickled_without_its_caches():
    model, inputs = models.unet()
    apply(model, channels_last=True)
    model(*inputs)
    twin = pickle.loads(pickle.dumps(model))
    assert vars(model)[edits.STATE].census
    assert vars(twin)[edits.STATE].census is None

    def states(root):
        found = filter(None, (vars(layer).get(edits.STATE) for layer in root.modules()))
        return [(state.options, state.rules, state.least_input) for state in found]

    assert states(twin) == states(model)


def test_one_internal_name():
    model = nn.ModuleList([models.unet()[0], models.vae("Decoder")[0], CLGroupNorm(1, 1), nn.LocalResponseNorm(2)])
    model.append(nn.Sequential(nn.Conv2d(1, 1, 3), nn.ReLU()))
    report = apply(model)
    assert names_of_ours([model, report]) == {
        *("lib_patch CLGroupNorm", "lib_patch Report"),
        "lib_patch.patching.pickles revive",
    }
