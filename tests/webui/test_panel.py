"""The panel's routes, its advice and the measurement, on a stand-in for the host."""

import dataclasses
import importlib
import itertools
import re
import sys
import threading
from unittest import mock

import pytest
import torch

import lib_patch
from lib_patch import runner
from lib_patch.measure import peak
from lib_patch.ops.group_norm import cpu as cpu_kernel
from lib_patch.patching.rules import norm, widening
from lib_patch.runtime import notices
from lib_patch.runtime.cuda import cards
from support import ROOT, models
from support.fake_host import PANEL
from support.remedies import follow

MEASUREMENT = f"{PANEL}/measurement"
OVER = ("done", "stopped", "failed")


@pytest.fixture
def loaded(host):
    host.load_scripts()
    host.load_model()
    host.vae.last_z_shape = None  # ldm adds this at its first call
    importlib.import_module("lib_patch.webui.panel.comparison")._TURN_SECONDS = 1e-9
    return host


def start(host):
    assert host.client.put(MEASUREMENT, params={"size": 128}).status_code == 200


def state_of(host):
    host.generate()
    return models.snapshot(host.unet), models.snapshot(host.vae), dict(host.options), dict(vars(host.flags))


def adapter():
    return importlib.import_module("lib_patch.webui.hosts").detect()


def advice(host):
    return [f"{item['text']} {item['remedy']}" for item in host.panel()["advice"]]


@pytest.mark.parametrize("options", [{}, {"fastnorm_enabled": False, "fastnorm_channels_last": "off"}])
def test_measurement(loaded, kernel_calls, options):
    loaded.options.update(options)
    before = state_of(loaded)
    start(loaded)
    measurement = loaded.wait_for(*OVER)
    assert (measurement["phase"], measurement["model"], measurement["size"]) == ("done", "model.safetensors", 128)
    assert (models.snapshot(loaded.unet), models.snapshot(loaded.vae), loaded.options, vars(loaded.flags)) == before
    assert loaded.modules.sd_models.reload_model_weights.called, "a refiner may have been left loaded"
    assert (loaded.queue_lock.locked(), loaded.shared.state.job) == (False, "")

    assert [result["title"] for result in measurement["results"]] == ["UNet step", "VAE decode"]
    for off, on, other in (result["rows"] for result in measurement["results"]):
        assert other["name"] == f"On, channels-last {'on' if options else 'off'}"
        assert off["difference"] == 0 < min(on["difference"], other["difference"]) < 1e-4
        assert all(row["seconds"] > 0 < row["peak_bytes"] for row in (off, on, other))
    assert {call.x.is_contiguous() for call in kernel_calls} == {True, False}


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch lacks half operations on the CPU")
@pytest.mark.parametrize(("half_seconds", "advised"), [(0.5, True), (1.0, False)])
def test_half_mode_is_advised_on_a_cpu_where_it_wins(loaded, monkeypatch, half_seconds, advised):
    precision = importlib.import_module("lib_patch.webui.panel.precision")
    monkeypatch.setattr(precision, "_SIDE", 8)
    seconds = {precision.HALF: half_seconds, "FastNorm off": 2.0}
    monkeypatch.setattr(precision.timing, "sample", lambda calls, *_: {n: [seconds.get(n, 1.0)] * 3 for n in calls})
    loaded.flags.no_half = True
    start(loaded)
    measurement = loaded.wait_for(*OVER)
    full, half = measurement["results"][-1]["rows"]
    assert full["difference"] == 0 < half["difference"] < 5e-3
    assert measurement["recommendation"].startswith("Change your flags" if advised else "Keep your settings")
    assert ("2.00x as fast in half mode. To get it, replace --no-half" in measurement["recommendation"]) == advised
    assert not measurement["can_apply"]


def test_it_waits_its_turn_and_can_give_it_up(loaded):
    loaded.modules.processing.process_images = mock.Mock(wraps=loaded.make_picture)
    with loaded.queue_lock:
        start(loaded)
        assert loaded.panel()["measurement"]["phase"] == "waiting"
        loaded.client.delete(MEASUREMENT)
        assert loaded.panel()["measurement"]["phase"] == "stopped"
        start(loaded)
        start(loaded)  # from a second tab
        assert not loaded.modules.processing.process_images.called
    assert loaded.wait_for(*OVER)["phase"] == "done"
    assert loaded.modules.processing.process_images.call_count == 1


@pytest.mark.parametrize("ending", ["Stop", "Interrupt", "error", "patching fails"])
def test_an_early_end_restores_everything(loaded, monkeypatch, ending):
    def while_off(*_):
        if hasattr(loaded.unet.out[0], "_fastnorm_stock"):
            return
        if ending == "error":
            raise MemoryError("<b>out of memory</b>")
        if ending == "patching fails":
            monkeypatch.setattr(norm.RULE, "make", mock.Mock(side_effect=MemoryError("planted fault")))
        loaded.shared.state.interrupted = ending == "Interrupt"
        if ending == "Stop":
            loaded.client.delete(MEASUREMENT)

    loaded.unet.time_embed.register_forward_hook(while_off)
    before, swap = state_of(loaded), norm.RULE.make
    start(loaded)
    measurement = loaded.wait_for(*OVER)
    assert measurement["phase"] == ("stopped" if ending.istitle() else "failed")
    assert ending.istitle() or "MemoryError" in measurement["message"]
    monkeypatch.setattr(norm.RULE, "make", swap)
    assert state_of(loaded) == before
    assert not loaded.queue_lock.locked()


def test_a_setting_applied_meanwhile_holds_afterwards(loaded):
    applied = threading.Event()
    loaded.unet.time_embed.register_forward_hook(lambda *_: applied.wait() and None)
    start(loaded)
    loaded.wait_for("running")
    assert loaded.panel()["status"]["norms"]["unet"] == 24, "the user's own state, not a trial's"
    assert "'unet': 24" in loaded.client.get(f"{PANEL}/report").json()
    loaded.options["fastnorm_enabled"] = False
    loaded.labels["fastnorm_enabled"].onchange()
    applied.set()
    assert loaded.wait_for(*OVER)["phase"] == "done"
    assert loaded.status()["norms"] == {"unet": 0, "vae": 0}
    assert [loaded.panel()["measurement"][key] for key in ("settings", "recommendation")] == ["FastNorm: True", None]
    assert loaded.client.put(f"{PANEL}/recommendation").status_code == 409


def test_no_model_and_a_bad_size(host):
    host.load_scripts()
    assert host.client.put(MEASUREMENT, params={"size": 10**6}).status_code == 422
    start(host)
    assert host.wait_for(*OVER)["message"] == "The measurement failed (no model is loaded)."


OTHERS = ("On, channels-last off", "On, half mode on", "On, with less exact sums")


@pytest.mark.parametrize(
    ("times", "differences", "words", "changes"),
    [
        (
            [[2, 2.1], [1, 1.1], [1, 1.05], [1, 1.2], [0.1]],
            {},
            "Keep your settings: a picture of 20 steps is 1.95x",
            None,
        ),
        (
            [[2], [1.5], [1], [1.2], [0.1]],
            {},
            "Apply will set “Channels-last layout” to off, and turn “Half mode” on.",
            {"channels_last": "off", "half_mode": True},
        ),
        ([[2], [1.5], [2], [1], [0.1]], {3: None}, "Keep your settings: a picture", None),
        ([[1], [2], [3], [3], [0.1]], {}, "Turn FastNorm off: a picture is 2.00x", {"enabled": False}),
        ([[1.9, 2.1, 2.1], [2], [2], [2], [0.1]], {}, "Keep your settings: for a whole picture, on and off are", None),
        ([[1, 3, 3], [2], [2], [2], [0.1]], {}, "Measure again: the rounds were too uneven to choose by", None),
        ([[1, 1, 3], [2], [2], [2], [0.1]], {}, "uneven to choose by. A picture with “FastNorm off” was 2.00x", None),
        ([[4], [2.7], [1, 1, 3], [2.7], [0.1]], {}, "measure again. A picture of 20 steps is 1.48x", None),
        ([[4], [2.7], [1, 1, 3], [2.7], [0.1]], {}, "“On, channels-last off” was 2.70x as fast", None),
        ([[1.01], [1], [1], [1], [1]], {}, "within the noise", None),
        ([[2], [1], [1], [1], [1]], {1: 0.2}, "Turn FastNorm off: the outputs differ", {"enabled": False}),
        ([[2], [1], [1], [1], [1]], {1: None}, "Please report this", {"enabled": False}),
        ([[2], [1], [1], [1], [1]], {0: None}, "NaNs even with FastNorm off", None),
    ],
)
def test_recommendation(card, host, times, differences, words, changes):
    host.devices.device = torch.device("cuda")
    choice = importlib.import_module("lib_patch.webui.panel.choice")
    chosen = choice.Settings()
    tried = choice.contenders(chosen, adapter(), is_channels_last=True, has_off=True)
    del tried[choice.REPLAYED]
    assert list(tried) == [choice.OFF, choice.ON, *OTHERS][: 4 if torch.__version__ < "2.7" else 5]
    steps = [choice.Entry(name, times[n], 0, differences.get(n, 0.001)) for n, name in enumerate(tried)]
    advised = choice.recommend(chosen, tried, steps, [])
    assert words in advised.verdict(chosen, is_applied=False)
    assert advised.settings == (changes and dataclasses.replace(chosen, **changes))


@pytest.mark.parametrize(
    ("setting", "seconds", "advised"),
    [("off", 0.5, "auto"), ("auto", 0.5, None), ("on", 0.5, None), ("on", 1.5, "auto"), ("auto", 1.5, None)],
)
def test_the_advice_on_replay(card, host, setting, seconds, advised):
    host.devices.device = torch.device("cuda")
    choice = importlib.import_module("lib_patch.webui.panel.choice")
    chosen = choice.Settings(replay=setting)
    tried = choice.contenders(chosen, adapter(), is_channels_last=True, has_off=True)
    assert [name for name, settings in tried.items() if settings.replay != "off"] == [choice.REPLAYED]
    times = {choice.OFF: 2, choice.REPLAYED: seconds}
    found = choice.recommend(chosen, tried, [choice.Entry(name, [times.get(name, 1)], 0, 0) for name in tried], [])
    assert found.settings == (advised and dataclasses.replace(chosen, replay=advised))


@pytest.mark.parametrize("is_chosen", [True, False])
def test_a_row_for_cudnns_attention(card, host, monkeypatch, is_chosen):
    host.devices.device = torch.device("cuda")
    choice = importlib.import_module("lib_patch.webui.panel.choice")
    monkeypatch.setattr(choice.cudnn_attention, "is_wanted", lambda _: True)
    tried = choice.contenders(
        choice.Settings(cudnn_attention=is_chosen), adapter(), is_channels_last=True, has_off=True
    )
    others = [name for name, settings in tried.items() if settings.cudnn_attention != is_chosen]
    assert others == ["On, torch's attention kernel" if is_chosen else "On, cuDNN's attention kernel"]


@pytest.mark.parametrize("step_off", [1.0, 2.0])
@pytest.mark.parametrize("decode_off", [0.1, 0.2])
def test_each_change_comes_with_its_own_reason(host, step_off, decode_off):
    choice = importlib.import_module("lib_patch.webui.panel.choice")
    chosen, vae_gains = choice.Settings(backend="naive", pack=False, vae=False), decode_off > 0.1
    tried = choice.contenders(chosen, adapter(), is_channels_last=True, has_off=True)
    assert {(settings.backend, settings.pack) for settings in tried.values()} == {("auto", True)}
    steps, decodes = (
        [choice.Entry(name, [off if name == choice.OFF else on], 0, 0.0) for name in tried]
        for off, on in ((step_off, 1.0), (decode_off, 0.1))
    )
    advised = choice.recommend(chosen, tried, steps, decodes)
    assert advised.settings == choice.Settings(vae=vae_gains)
    verdict, vae = advised.verdict(chosen, is_applied=False), "turn “Use it in the VAE too” on, and " * vae_gains
    assert verdict.startswith("Change your settings: the naive backend is slower than no FastNorm at all. Packed")
    assert ("A VAE decode is 2.00x as fast with FastNorm." in verdict) == vae_gains
    assert verdict.endswith(f"Apply will set “Backend” to auto, and {vae}turn “Pack weights on the CPU” on.")


@pytest.mark.parametrize(
    ("changed", "times", "opening"),
    [
        ({}, [1, 1], "Keep your settings: no other setting was faster. Half precision on a CPU takes hours"),
        ({"enabled": False}, [1, 1], "Change your settings: half precision on a CPU takes hours without FastNorm."),
        ({"vae": False}, [1, 1], "Change your settings: half precision on a CPU takes hours without FastNorm."),
        ({}, [2, 1], "Change your settings: “On, channels-last off” is 2.00x"),
        ({"enabled": False}, [1, 2, 2], "Leave FastNorm off: a picture is 2.00x"),
        ({"enabled": False, "pack": False}, [2, 1, 1], "Change your settings: a picture of 20 steps is 2.00x"),
    ],
)
def test_a_verdicts_reason_belongs_to_its_advice(host, changed, times, opening):
    choice = importlib.import_module("lib_patch.webui.panel.choice")
    chosen = choice.Settings(**changed)
    tried = choice.contenders(chosen, adapter(), is_channels_last=True, has_off=len(times) == 3)
    steps = [choice.Entry(name, [seconds], 0, 0.0) for name, seconds in zip(tried, times, strict=True)]
    assert choice.recommend(chosen, tried, steps, []).text.startswith(opening)


def test_apply_once_twice_and_after_another_checkpoint_was_chosen(loaded, monkeypatch):
    choice = importlib.import_module("lib_patch.webui.panel.choice")
    monkeypatch.setattr(choice, "recommend", lambda *_: choice.Recommendation("Change.", choice.Settings()))
    loaded.options["fastnorm_backend"] = "naive"
    start(loaded)
    assert loaded.wait_for(*OVER)["can_apply"]

    loaded.options["sd_model_checkpoint"] = "other.safetensors"
    assert [loaded.panel()["measurement"][key] for key in ("can_apply", "recommendation")] == [False, None]
    assert "another checkpoint" in loaded.client.put(f"{PANEL}/recommendation").json()["detail"]
    loaded.options["sd_model_checkpoint"] = "model.safetensors"

    for _ in range(2):
        assert loaded.client.put(f"{PANEL}/recommendation").json() == {"fastnorm_backend": "auto"}
        measurement = loaded.panel()["measurement"]
        assert (measurement["recommendation"], measurement["can_apply"]) == (
            "Change. Applied: set “Backend” to auto.",
            False,
        )
        assert (loaded.status()["backend"], measurement["change_since"]) == ("cpu", None)


def test_a_vae_that_overflows_only_with_fastnorm_off_is_measured_on_its_runner(loaded):
    def overflow_unless_scaled(decoder, _, y):
        how, runner.state_of(decoder).last_run = runner.last_run(decoder), None
        seen.append(how and how.why_not)
        return y if how else y * torch.nan

    seen, loaded.options["fastnorm_vae"] = [], False
    loaded.vae.register_forward_hook(overflow_unless_scaled)
    loaded.client.put(f"{PANEL}/measurement", params={"size": 128})
    measurement = loaded.wait_for("done", "failed")
    assert set(seen) == {None}
    assert [row["difference"] is None for row in measurement["results"][1]["rows"]] == [True, False, False]
    assert "FastNorm off, the VAE overflows" in measurement["recommendation"]
    assert measurement["recommendation"].endswith("turn “Use it in the VAE too” on.")
    assert loaded.picture.isfinite().all(), "or the host would convert its VAE to float32"


def test_the_lamp_and_the_last_decode_stay_the_pictures(loaded):
    def overview():
        return [loaded.panel()[key] for key in ("status", "headline", "advice")]

    with loaded.vae.norm_out.register_forward_hook(lambda layer, inputs, y: y.mean() and None):
        loaded.generate(torch.randn(1, 4, 16, 8))
    notices.post(runner.CHECK, "the VAE runs its own code (planted).")
    before, meanwhile = overview(), []
    assert (before[0]["last_decode"]["lost"], before[1]["lamp"], len(before[2])) == ("memory", "warning", 2)
    with loaded.vae.register_forward_hook(lambda *_: meanwhile.append(overview())):
        start(loaded)
        assert loaded.wait_for(*OVER)["phase"] == "done"
    after = overview()
    assert (meanwhile[-1], after[0]["last_decode"], after[1:]) == (before, before[0]["last_decode"], before[1:])


def test_on_a_cpu_stock_half_precision_is_not_timed(loaded, monkeypatch):
    monkeypatch.setattr(widening, "is_needed", lambda _: True)
    start(loaded)
    measurement = loaded.wait_for(*OVER)
    assert [row["name"] for row in measurement["results"][0]["rows"]] == ["FastNorm on", "On, channels-last off"]
    assert "takes hours" in measurement["recommendation"]
    assert "| FastNorm on | " in loaded.client.get(f"{PANEL}/report").json()


def test_peak_counts_what_is_alive_at_once():
    x = torch.ones(1000)

    def call():
        for _ in range(5):
            (x.view(10, 100) + x.mul_(1).view(10, 100)).t().neg()

    assert peak.on_device(call, x.device) == 2 * x.nbytes


def test_no_advice_while_all_is_well(loaded):
    assert advice(loaded) == []


def test_advice_on_a_fallback(loaded, monkeypatch):
    monkeypatch.setattr(cpu_kernel, "prepare", lambda device, dtype: "Numba is missing")
    (line,) = advice(loaded)
    assert "as Numba is missing. Install or repair Numba" in line


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (lambda host: host.unet.to(torch.float8_e4m3fn), "without FP8"),
        (lambda host: setattr(host.flags, "no_half", True), "replace --no-half with --force-fp16"),
        (lambda host: host.options.update(fastnorm_backend="naive"), "Set Backend to auto"),
        (lambda host: setattr(host.shared.sd_model.model, "diffusion_model", torch.nn.Linear(1, 1)), "Flux"),
    ],
)
def test_advice(loaded, cause, words):
    cause(loaded)
    assert [words in line for line in advice(loaded)] == [True]


def test_following_every_warning_at_once_leads_to_a_webui_that_generates(host, monkeypatch):
    """With no card, for each set of flags, on a WebUI with and without half mode, and on an old and a new torch."""

    def restart(flags, half_mode, has_half_mode, has_half_operations):
        host.fire("script_unloaded")
        for topic in notices.standing():
            notices.post(topic, None)
        monkeypatch.setattr(half, "cpu_has_half_operations", lambda: has_half_operations)
        monkeypatch.setattr(
            sys.modules["lib_patch.webui.hosts.a1111"], "cpu_has_half_operations", half.cpu_has_half_operations
        )
        host.flags.force_fp16, host.flags.no_half = "--force-fp16" in flags, "--no-half" in flags
        host.flags.precision = "full" if "full" in flags else "autocast"
        host.devices.dtype = torch.float32 if host.flags.no_half else torch.float16
        vars(host.devices).update(force_fp16=False) if has_half_mode else vars(host.devices).pop("force_fp16", None)
        host.options["fastnorm_half_mode"] = half_mode
        sys.modules["lib_patch.webui.extension"].SESSION.load()
        return [item["remedy"] for item in host.panel()["advice"]]

    host.load_scripts()
    half = sys.modules["lib_patch.webui.hosts.half_mode"]
    choices = ([[], ["--no-half"]], [[], ["--precision", "full"]], [[], ["--force-fp16"]], *[[True, False]] * 3)
    for no_half, full, force, half_mode, *abilities in itertools.product(*choices):
        flags = no_half + full + force
        remedies = restart(flags, half_mode, *abilities)
        for _ in range(3):
            assert len(remedies) <= 1, flags
            for remedy in remedies:
                if "COMMANDLINE_ARGS" in remedy:
                    flags = follow(remedy, flags)
                else:
                    half_mode = "Half mode on" in remedy
            remedies = restart(flags, half_mode, *abilities)
            assert host.flags.no_half or host.devices.force_fp16, flags
        assert remedies == [], flags


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_no_half_beside_force_fp16_has_one_remedy(host, device):
    host.flags.no_half = host.flags.force_fp16 = True
    host.devices.device = torch.device(device)
    host.load_scripts()
    assert [follow(line, ["--no-half", "--force-fp16"]) for line in advice(host)] == [["--force-fp16"]]


def test_a_model_to_which_nothing_applies(loaded):
    loaded.load_model(vae=torch.nn.Conv3d(1, 1, 1))
    loaded.shared.sd_model.model.diffusion_model = torch.nn.Linear(1, 1)
    assert loaded.panel()["headline"] == {"text": "On, but nothing applies to this model", "lamp": "off"}
    assert ["nothing to speed up" in line for line in advice(loaded)] == [True]


@pytest.mark.parametrize("setting", [{"fastnorm_fp16_sums": True}, {"fastnorm_backend": "naive"}, {}])
def test_a_setting_that_cannot_work_is_never_green(loaded, setting):
    loaded.options.update(setting)
    loaded.devices.dtype = torch.float32 if setting else torch.float16
    assert (loaded.panel()["headline"]["lamp"], len(advice(loaded))) == ("warning", 1)


@pytest.mark.parametrize(("name", "warned"), [("GeForce GTX 1660 SUPER", True), ("GeForce RTX 2060", False)])
def test_advice_on_a_card(card, loaded, monkeypatch, name, warned):
    loaded.devices.device, loaded.options["fastnorm_enabled"] = torch.device("cuda"), False
    monkeypatch.setattr(cards, "find", lambda device: cards.Card(0, name, 75))
    assert [name in line and "--upcast-sampling" in line for line in advice(loaded)] == [True] * warned


def test_report_is_doctors_with_no_model_name(loaded):
    report = loaded.client.get(f"{PANEL}/report").json()
    assert all(words in report for words in (torch.__version__, "**WebUI:** A1111", "{'unet': 24, 'vae': 14}"))
    assert f"**FastNorm:** {lib_patch.__version__}" in report
    assert "safetensors" not in report


@pytest.mark.parametrize(
    "path", [r"C:\Users\Ann O'Lee\sd (2)\nvrtc.dll", "/mnt/Ann Lee/lib.so", r"\\Ann\models", "~/Ann", "D:/Ann Lee"]
)
def test_the_report_has_a_failed_measurements_error_and_no_path(loaded, path):
    loaded.unet.register_forward_pre_hook(mock.Mock(side_effect=OSError(f"cannot read {path}, sorry")))
    start(loaded)
    loaded.wait_for("failed")
    report = loaded.client.get(f"{PANEL}/report").json()
    assert "The measurement failed (OSError: cannot read (a path), sorry)." in report
    assert re.findall(r".*[\\/].*", report) == ["<details><summary>Details</summary>", "</details>"]


def test_each_link_to_the_manual_leads_to_its_heading_and_nothing_else_is_served(loaded):
    places = re.findall(r'"(\w+\.md)#?([\w-]*)"', (ROOT / "javascript/fastnorm.js").read_text(encoding="utf-8"))
    assert len(places) > 3
    for page, anchor in places:
        text = loaded.client.get(f"{PANEL}/manual/docs/{page}").text
        assert "<table>" in text
        assert f' id="{anchor}' in text
    assert loaded.client.get(f"{PANEL}/manual/docs/panel.png").headers["content-type"] == "image/png"
    for name in ("install.py", "docs/%2e%2e/install.py", "docs"):
        assert loaded.client.get(f"{PANEL}/manual/{name}").status_code == 404


@pytest.mark.parametrize(("ui_accounts", "expected"), [([], 200), ([("ann", "one")], 401)])
def test_the_panel_is_as_open_as_the_ui(host, ui_accounts, expected):
    host.flags.api_auth, host.modules.initialize_util.get_gradio_auth_creds = "bo:two", lambda: ui_accounts
    host.load_scripts()
    requests = [("GET", f"{PANEL}/state"), ("GET", f"{PANEL}/report"), ("DELETE", MEASUREMENT)]
    assert {host.client.request(*request).status_code for request in requests} == {expected}
