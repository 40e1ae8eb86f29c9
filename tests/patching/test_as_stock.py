"""A patched model is the stock model, to everything but the clock."""

import contextlib
import copy
import gc
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import fx, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.nn.utils import prune

from lib_patch import CLGroupNorm, apply, remove
from lib_patch.ops.convolution import engines
from lib_patch.ops.group_norm import GROUP_NORM
from lib_patch.patching import edits
from lib_patch.runtime import torch_compat
from support import models
from support.models import assert_same, snapshot

pytestmark = [pytest.mark.small_layers, pytest.mark.usefixtures("no_grad")]


def small():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3), nn.Linear(10, 4)]
    return models.seeded(nn.Sequential(*layers)), (torch.randn(2, 3, 12, 12),)


def twins(build=small, **options):
    stock, inputs = build()
    apply(patched := copy.deepcopy(stock), **options)
    return patched, stock, inputs


def strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


class Noisy(nn.Module):
    """Its result depends on its input's layout."""

    def forward(self, x):
        return x + torch.randn_like(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def random_layer(pick, channels):
    def conv(cls=nn.Conv2d, **more):
        taps = pick([1, 3, 5])
        return cls(channels, channels, taps, padding=taps // 2, bias=pick([True, False]), **more)

    def activation():
        return pick([nn.ReLU, nn.SiLU, nn.GELU, nn.Tanh, nn.Softplus, lambda: nn.LeakyReLU(0.1, True)])()

    builders = [
        *(conv, activation, Noisy),
        lambda: conv(padding_mode=pick(["circular", "reflect"]), groups=pick([1, 2])),
        lambda: conv(nn.ConvTranspose2d),
        lambda: nn.GroupNorm(pick([1, 2]), channels, affine=pick([True, False])),
        lambda: nn.LocalResponseNorm(pick([2, 3])),
        lambda: nn.Linear(12, 12),
        lambda: nn.Sequential(conv(), activation()),
        lambda: Residual(conv(), activation(), conv()),
        lambda: fx.symbolic_trace(Residual(conv(), activation(), conv())),
    ]
    return pick(builders)()


@pytest.mark.parametrize("seed", range(150))
def test_random_models(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    channels = pick([2, 6, 16])
    stock = nn.Sequential(*(random_layer(pick, channels) for _ in range(5)))
    x = pick(
        [
            torch.randn(2, channels, 9, 12),
            torch.randn(2, 9, 12, channels).permute(0, 3, 1, 2),
            torch.randn(9, 12, channels).permute(2, 0, 1)[None],
            torch.randn(1, channels, 12, 9).mT,
        ]
    )
    patched = copy.deepcopy(stock)
    apply(patched, channels_last=pick([None, False]), fuse=pick([True, True, False]), pack=pick([None, False]))
    results = []
    for model in (patched, stock):
        torch.manual_seed(seed)
        with pick([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            results.append(model(x.clone(memory_format=torch.preserve_format)).detach())
    assert type(results[0]) is torch.Tensor
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-4)
    assert strides(results[0]) == strides(results[1])


def test_every_layer_gives_stocks_strides():
    patched, stock, _ = twins(channels_last=False)
    ours = theirs = torch.rand(12, 12, 3).permute(2, 0, 1)[None]
    for patched_layer, stock_layer in zip(patched, stock, strict=True):
        ours, theirs = patched_layer(ours), stock_layer(theirs)
        assert strides(ours) == strides(theirs)


def test_an_unknown_model_keeps_its_parameters():
    model, (x,) = small()
    model.share_memory()
    prune.l1_unstructured(model[3], "weight", 0.5)
    optimizer = torch.optim.Adam(model.parameters())

    @torch.enable_grad()
    def train(model, optimizer):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    train(model, optimizer)
    model(x)  # leaves a pruned weight that can be copied
    stock, stock_optimizer = copy.deepcopy((model, optimizer))
    before = [(parameter.data_ptr(), parameter.stride()) for parameter in model.parameters()]
    assert not apply(model).channels_last
    assert [(parameter.data_ptr(), parameter.stride()) for parameter in model.parameters()] == before
    train(model, optimizer), train(stock, stock_optimizer)
    assert_same(*(nn.utils.parameters_to_vector(each.parameters()) for each in (model, stock)))
    assert_same(model(x).view(2, -1), stock(x).view(2, -1))


def test_only_the_known_part_of_a_model_is_converted():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), models.vae("Decoder")[0], Noisy())
    assert apply(model).channels_last
    assert model[0](torch.randn(1, 4, 5, 5)).is_contiguous()
    assert vars(model[1].conv_in)[edits.STATE].options.channels_last


@pytest.mark.parametrize("duplicate", [copy.copy, nn.Module._replicate_for_data_parallel])
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("index", [0, 2])
def test_a_shallow_copy_with_other_weights(duplicate, channels_last, index):
    patched, stock, _ = twins(channels_last=channels_last)
    x = torch.randn(2, (3, 0, 8)[index], 6, 6)
    patched[index](x)
    twin = duplicate(patched[index])
    twin._parameters = {name: nn.Parameter(2 * value) for name, value in stock[index].named_parameters()}
    del patched
    gc.collect()
    assert_same(twin(x), 2 * stock[index](x))


def test_forward_is_still_a_bound_method():
    for layer in twins(models.unet)[0].modules():
        assert (layer.forward.__self__, layer.forward.__func__) == (layer, type(layer).forward)


@pytest.mark.parametrize("build", [small, models.unet])
def test_saved_whole(build):
    patched, _, inputs = twins(build)
    torch.save(patched, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(*inputs), patched(*inputs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("channels_last", [None, True])
@pytest.mark.parametrize("build", [small, models.resnet_block])
def test_export_and_vmap(build, channels_last):
    patched, stock, inputs = twins(build, channels_last=channels_last)
    if torch.__version__ >= "2.2":  # before, it takes no layer that has a hook
        assert_same(torch.export.export(patched, inputs).module()(*inputs), stock(*inputs))
    if not channels_last:  # vmap cannot ask a tensor for that layout
        batches = [torch.stack([x, 2 * x]) for x in inputs]
        assert_same(torch.vmap(patched)(*batches), torch.vmap(stock)(*batches))


@pytest.mark.filterwarnings("ignore")
def test_keywords_and_nested_tensors():
    patched, stock, (x,) = twins()
    h = stock[0](input=x)
    assert_same([patched[0](input=x), patched(input=x)], [h, stock(x)])
    assert_same([patched[2](input=h), patched[2](x=h)], [stock[2](h)] * 2)
    nested = torch.nested.nested_tensor([torch.randn(2, 10), torch.randn(3, 10)])
    assert_same(patched[4](nested).unbind(), stock[4](nested).unbind())


@pytest.mark.parametrize("build", [models.resnet_block, lambda: (nn.GroupNorm(2, 4), (torch.randn(2, 4, 3),))])
def test_someone_subclasses_ours_and_puts_it_back_after_remove(build, kernel_calls):
    patched, stock, inputs = twins(build)
    parent = type(patched)
    patched.__class__ = type("Merging", (parent,), {})
    remove(patched)
    assert torch.equal(patched(*inputs), stock(*inputs))
    patched.__class__ = parent
    assert torch.equal(patched(*inputs), stock(*inputs))
    assert kernel_calls == []
    remove(patched)
    assert snapshot(patched)[0] == snapshot(stock)[0]


def test_two_threads_apply_and_remove():
    model, _ = models.unet()
    stock = snapshot(model)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda turn: (apply(model, fuse=turn % 2 == 0), remove(model)), range(16)))
    assert snapshot(model) == stock


@pytest.mark.parametrize("cls", [nn.GroupNorm, nn.Conv2d, nn.Linear])
def test_ctrl_c_inside_a_forward(cls, monkeypatch):
    patched, _, inputs = twins(models.unet)
    expected, functions = patched(*inputs), (dict(vars(torch)), dict(vars(functional)))

    def interrupt(self, x):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(cls, "forward", interrupt)
        with pytest.raises(KeyboardInterrupt):
            patched(*inputs)
    assert not torch.overrides.has_torch_function(inputs)
    assert functions == (vars(torch), vars(functional))
    assert torch.equal(patched(*inputs), expected)


def test_with_no_kernel_groupnorm32_still_computes_in_float32(monkeypatch):
    from lib_patch.ops.group_norm import cpu

    monkeypatch.setattr(cpu, "prepare", lambda *_: "no Numba")
    norm, x = models.library("ldm", "diffusionmodules.util").GroupNorm32(2, 4), torch.randn(2, 4, 9).half()
    expected = norm(x)
    apply(norm)
    assert isinstance(norm, CLGroupNorm)
    assert torch.equal(norm(x), expected)


@pytest.mark.real_sizes
def test_small_layers_stay_stock(engine_calls, kernel_calls):
    mlp = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    stock = snapshot(mlp)
    apply(mlp)
    assert snapshot(mlp) == stock

    wide = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU())
    patched, stock, inputs = twins()
    apply(wide)
    wide(torch.randn(2, 1024))
    assert torch.equal(patched(*inputs), stock(*inputs))
    assert engine_calls == kernel_calls == []
    wide(torch.randn(256, 1024))
    assert [call.fused for call in engine_calls] == [["relu"]]


def test_every_hook_has_a_name():
    """An extension that looks for its own hooks reads the name of each."""
    hooks = [hook for layer in twins(models.unet)[0].modules() for hook in torch_compat.hooks_of(layer)]
    assert {hook.__name__.split()[0] for hook in hooks} == {"fastnorm"}


@pytest.mark.parametrize("owner", [nn.GroupNorm, nn.Conv2d, "kernel", "engine"])
def test_an_error_inside_a_block_frees_its_input_at_once(owner, monkeypatch):
    block, _, (x, emb) = twins(models.res_block, channels_last=True)
    x = x.contiguous(memory_format=torch.channels_last)

    def fail(*_):
        raise MemoryError

    places = {"kernel": (GROUP_NORM, "run"), "engine": (engines, "run")}
    monkeypatch.setattr(*places.get(owner, (owner, "forward")), fail)
    kept = StorageWeakRef(x.untyped_storage())
    gc.disable()
    try:
        with contextlib.suppress(MemoryError):
            block(x, emb)
            pytest.fail("nothing raised")
        del x
        assert kept.expired()
    finally:
        gc.enable()
