"""The examples, the nodes' lines, search, help and the switch, in Chromium. Screenshots go to pytest's --basetemp."""

import pytest

from support import browser

from .comfyui import SWITCH, started
from .webui import PROJECT

EXAMPLES = sorted(file.stem for file in PROJECT.glob("example_workflows/*.json"))
SMALL = {"width": 192, "height": 192, "steps": 3}


@pytest.fixture(scope="module")
def comfy(comfy_folder):
    with started(comfy_folder, "--cpu") as comfy:
        comfy.client.post("/settings", json={"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False})
        yield comfy


@pytest.fixture
def page(comfy):
    with browser.page_at(str(comfy.client.base_url), viewport={"width": 1440, "height": 780}) as page:
        wait_until_ready(page)
        yield page
        errors = browser.errors_of_ours(page)
        assert [error for error in errors if "/en.md" not in error] == []  # the page first asks for translated help


def wait_until_ready(page):
    page.wait_for_function("window.app?.vueAppReady && app.extensionManager.workflow.activeWorkflow")
    page.wait_for_function("!app.extensionManager.spinner")


def open_example(page, name, **values):
    """As the dialog of templates does. Then set the widgets that have these names."""
    page.evaluate(
        """async ([name, values]) => {
            const example = await (await app.api.fetchApi(`/workflow_templates/fastnorm/${name}.json`)).json();
            await app.loadGraphData(example, true, true, name);
            for (const widget of app.rootGraph.nodes.flatMap((node) => node.widgets ?? []))
                if (widget.name in values) widget.value = values[widget.name];
        }""",
        [name, values],
    )


def command(page, name):
    page.evaluate("name => { app.extensionManager.command.execute(name) }", name)


def start_run(page):
    page.evaluate(
        """() => {
            window.ended = new Promise((done) => ["execution_success", "execution_error"].forEach(
                (event) => app.api.addEventListener(event, () => done(event), {once: true})));
            return app.queuePrompt(0);
        }"""
    )


def run(page):
    start_run(page)
    assert page.evaluate("window.ended") == "execution_success"


def lines(page):
    """Once the server has answered what the page has asked so far."""
    page.evaluate("app.api.fetchApi('/fastnorm/lines').then(() => new Promise((done) => setTimeout(done, 700)))")
    return page.locator(".fastnorm-line:visible").all_inner_texts()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_opens_with_a_note_and_runs(comfy, page, name, tmp_path):
    assert name in comfy.client.get("/workflow_templates").json()["fastnorm"]
    open_example(page, name, **SMALL)
    page.get_by_text("Then press" if "upscale" in name else "Choose an SD 1.5").first.wait_for()
    assert page.evaluate("app.rootGraph.nodes.filter((node) => node.has_errors).length") == 0
    run(page)
    assert all(lines(page))
    page.wait_for_timeout(1500)
    page.screenshot(path=tmp_path / f"{name}.png")
    assert comfy.client.get(f"/api/workflow_templates/fastnorm/{name}.jpg").is_success


def test_a_line_survives_saving_and_reloading_and_goes_with_a_bypass(page):
    open_example(page, "FastNorm text to picture", **SMALL, seed=2)
    run(page)
    shown = lines(page)
    assert [line.partition(":")[0] for line in shown] == ["Last sampling", "Last decode"]
    command(page, "Comfy.SaveWorkflow")
    page.get_by_role("dialog").get_by_role("textbox").fill("mine")
    page.keyboard.press("Enter")
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow.path.endsWith('mine.json')")
    page.wait_for_timeout(1500)  # the page stores its tabs after a pause
    page.reload()
    wait_until_ready(page)
    page.locator(".fastnorm-line").first.wait_for()
    assert lines(page) == shown
    run(page)  # from the cache
    assert lines(page) == shown
    page.evaluate("app.rootGraph.nodes.find((node) => node.type === 'FastNormVAE').mode = 4")
    run(page)
    assert lines(page) == [shown[0], ""]


def test_a_line_stays_with_its_tab(page):
    open_example(page, "FastNorm text to picture", **SMALL | {"steps": 40, "seed": 3})
    first = page.evaluate("app.extensionManager.workflow.activeWorkflow.path")
    start_run(page)
    command(page, "Comfy.DuplicateWorkflow")
    page.wait_for_function("first => app.extensionManager.workflow.activeWorkflow.path !== first", arg=first)
    assert page.evaluate("window.ended") == "execution_success"
    assert lines(page) == ["", ""]
    command(page, "Workspace.PreviousOpenedWorkflow")
    page.get_by_text("Last decode: 192 x 192, whole").wait_for()


def test_search_finds_our_nodes(page):
    command(page, "Comfy.NewBlankWorkflow")
    for word, title in {"seamless": "Upscale", "tile": "Upscale", "black": "VAE", "faster": "Model"}.items():
        page.mouse.dblclick(700, 600)
        page.get_by_role("dialog").locator("input[type=text]").first.fill(word)
        page.get_by_role("dialog").get_by_text(f"FastNorm {title}").first.wait_for(timeout=20_000)
        page.keyboard.press("Escape")
        page.get_by_role("dialog").wait_for(state="hidden")


def test_each_node_has_its_help_page(page):
    command(page, "Comfy.NewBlankWorkflow")
    for node, words in {
        "Model": "Put it anywhere between",
        "VAE": "Put it after",
        "Upscale": "Use it in place",
    }.items():
        page.evaluate(
            """(type) => {
                app.rootGraph.clear();
                const node = app.rootGraph.add(Object.assign(LiteGraph.createNode(type), {pos: [300, 300]}));
                app.canvas.selectItems([node]);
            }""",
            f"FastNorm{node}",
        )
        page.get_by_test_id("info-button").click()
        page.get_by_text(words).wait_for(timeout=20_000)


def test_the_switch(comfy, page, tmp_path):
    open_example(page, "FastNorm text to picture", **SMALL)
    page.evaluate("for (const node of app.rootGraph.nodes) if (node.type.startsWith('FastNorm')) node.mode = 4")
    run(page)
    for is_on in (True, False):
        command(page, "Comfy.ShowSettingsDialog")
        page.get_by_role("dialog").get_by_text("FastNorm", exact=True).first.click()
        page.get_by_text("Use FastNorm in every workflow", exact=True).last.wait_for()
        with page.expect_response(lambda response: SWITCH in response.url):
            page.get_by_role("dialog").get_by_role("switch").click()
        page.screenshot(path=tmp_path / f"switch {is_on}.png")
        page.keyboard.press("Escape")
        before = len(comfy.log())
        run(page)  # nothing in the workflow has changed
        news = comfy.log()[before:]
        assert ("FastNorm Model: Last sampling" in news, "FastNorm VAE: Last decode" in news) == (is_on, is_on)
