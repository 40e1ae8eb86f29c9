// Draws the panel in Settings > FastNorm from what lib_patch/webui/panel/routes.py reports.
// Everything from the server goes in as text nodes: a model's name or an error may look like HTML.
/* global opts */
(() => {
    "use strict";

    const POLL_MILLISECONDS = 700;
    const LONGEST_POLL_MILLISECONDS = 30000;
    const PATIENCE_MILLISECONDS = 500; // before a wait is shown
    const HINT = "Measuring tries FastNorm's settings on your model, and recommends the fastest. It changes none by itself.";
    const FIRST_REPORT = "Writing the report… The first one may take a minute, while kernels are built.";
    const BACKENDS = {
        cuda: "FastNorm's CUDA kernel",
        cpu: "FastNorm's CPU kernel",
        naive: "plain torch operations",
        torch: "torch's own kernel",
    };

    // Each a pattern that finds the term, what it means, and the place in the manual that says more.
    const TERMS = [
        ["norms", "A norm is a layer that evens out the numbers inside the model.", "panel.md#what-it-shows"],
        ["sdp", "Scaled dot-product attention: torch's own way to relate each place in the picture to the others.", "settings.md#attention"],
        ["channels-last", "An order of the picture's numbers in memory that suits CPUs and RTX cards.", "settings.md"],
        ["half mode", "The model runs in half precision throughout, with no conversions between its layers.", "settings.md#half-mode"],
        ["strips?", "The picture was computed a few rows at a time, which gives the same picture in less memory.", "vae.md#large-pictures-in-little-memory"],
        ["parked", "Parts of the picture waited in the computer's RAM, as the card was short of memory.", "vae.md#large-pictures-in-little-memory"],
        ["tiles", "Overlapping squares, which the WebUI upscales one by one and blends. They can leave seams.", "upscalers.md#upscaling-without-tiles"],
        ["replay", "The card repeats a step's work from a CUDA graph, so that it need not wait for the processor.", "replay.md"],
        ["cuDNN", "NVIDIA's library, whose attention stands in where torch has no flash attention.", "settings.md#attention"],
        ["less exact sums", "The UNet adds up its numbers in half precision, so details of the picture change.", "settings.md#less-exact-sums"],
    ];

    // Each a heading, a row's key, and what shows its value. The first row chooses a column's unit.
    // In every column less is better, so that the bars can all be read in one way.
    function charts({ title, rows: [first] }, device) {
        const time = (seconds) => (first.seconds > 1 ? figure(seconds, "s") : figure(seconds * 1e3, "ms"));
        const hasRate = title === "UNet step" && first.seconds <= 1; // as in the WebUI's console
        return [
            ["Time", "seconds", (seconds) => (hasRate ? `${time(seconds)}, ${figure(1 / seconds, "it/s")}` : time(seconds))],
            [`Peak ${device === "cpu" ? "RAM" : "VRAM"}, besides weights`, "peak_bytes", (count) => bytes(count, first.peak_bytes)],
            ["Difference from the first row", "difference", (share) => (share === null ? "NaN" : percent(share))],
        ];
    }

    function figure(value, unit) {
        return `${value < 999.5 ? value.toPrecision(3) : Math.round(value)} ${unit}`;
    }

    function bytes(count, typical = count) {
        return typical < 999.5e6 ? figure(count / 1e6, "MB") : figure(count / 1e9, "GB");
    }

    function percent(share) {
        return share > 0 && share < 1e-5 ? "< 0.001%" : `${Number((share * 100).toPrecision(2))}%`;
    }

    // make("p.note", "text", node) gives <p class="fastnorm-note">.
    function make(selector, ...children) {
        const [tag, ...classes] = selector.split(".");
        const element = document.createElement(tag);
        element.classList.add(...classes.map((name) => `fastnorm-${name}`));
        element.append(...children);
        return element;
    }

    function linkToManual(text, place, title) {
        return Object.assign(make("a", text), { href: `./fastnorm/panel/manual/docs/${place}`, target: "_blank", title });
    }

    // Splits a text into nodes, in which each of the TERMS has a tooltip and a link.
    function explained(text) {
        return text.split(new RegExp(`\\b(${TERMS.map(([term]) => term).join("|")})\\b`, "i")).map((part) => {
            const [, meaning, place] = TERMS.find(([term]) => new RegExp(`^${term}$`, "i").test(part)) ?? [];
            return meaning ? linkToManual(part, place, meaning) : part;
        });
    }

    async function ask(path, method = "GET") {
        const reply = await fetch(`./fastnorm/panel/${path}`, { method, cache: "no-store" });
        if (!reply.ok) throw new Error((await reply.json().catch(() => ({}))).detail ?? `HTTP ${reply.status}`);
        return reply.json();
    }

    function drawStatus({ status, headline, advice }, isOpen) {
        const part = (name) => `${status.norms[name]} norms swapped, ${status.dtypes[name] ?? "not loaded"}`;
        const facts = [
            ["Model", status.model ?? "none loaded"],
            ["UNet", part("unet")],
            ["VAE", part("vae")],
            ["Backend", `${BACKENDS[status.backend] ?? "the WebUI's own"}, on ${status.device}`],
            ["Layout", status.channels_last ? "channels-last" : "the WebUI's own"],
            ["Attention", `${status.attention ?? "the WebUI's own"}${status.cudnn_attention ? ", by cuDNN" : ""}`],
            ["Half mode", status.half_mode_flag ? `on, by the flag ${status.half_mode_flag}` : status.half_mode ? "on" : "off"],
        ];
        if (status.replay) facts.push(["Replay", status.replay]);
        if (status.last_decode) facts.push(["Last decode", describeDecode(status.last_decode)]);
        if (status.last_upscale) facts.push(["Last upscale", describeUpscale(status.last_upscale)]);
        if (status.packed_bytes) facts.push(["Packed weights", bytes(status.packed_bytes)]);
        const drawFact = ([name, value]) => make("div", make("dt", ...explained(name)), make("dd", ...(name === "Model" ? [value] : explained(value))));
        return [
            make("h3.headline", make(`span.lamp.lamp-${headline.lamp}`), headline.text),
            make("dl.facts", ...facts.map(drawFact)),
            ...(status.rules.length ? [drawRules(status.rules, isOpen)] : []),
            ...advice.map(({ text, remedy }) => make("p.advice", make("strong", text), " ", remedy)),
        ];
    }

    function describeDecode({ why_not: whyNot, stopped, failed, width, height, dtype, scaled, strips, bytes: needed, parked }) {
        if (stopped || failed) return stopped ? "stopped" : whyNot;
        if (whyNot) return `not by FastNorm, as ${whyNot}`;
        const way = `${strips ? `in ${strips} strip${strips > 1 ? "s" : ""}` : "whole"}, ${dtype}${scaled ? " without overflow" : ""}`;
        const inRam = parked ? ` on the card, with ${bytes(parked)} parked in RAM` : "";
        return `${width} × ${height}, ${way}, in about ${bytes(needed)}${inRam}`;
    }

    function describeUpscale({ architecture, why_not: whyNot, wraps, stopped }) {
        if (stopped) return `${architecture}, stopped`;
        const way = whyNot ? `in the WebUI's tiles, as ${whyNot}` : "without tiles";
        return `${architecture}, ${wraps ? "seamless, " : ""}${way}`;
    }

    function drawRules(rules, isOpen) {
        const short = rules.filter(({ taken, total }) => taken < total).length;
        const summary = short ? `Fast paths: ${short} of ${rules.length} leave some layers as they are` : "Fast paths: all in use";
        const rows = rules.map(({ rule, taken, total, why_not: whyNot }) =>
            make("li", make("strong", rule), `: ${[`${taken} of ${total}`, ...whyNot].join("; ")}`),
        );
        return Object.assign(make("details.rules", make("summary", summary), make("ul", ...rows)), { open: isOpen });
    }

    function drawResult(result, device) {
        const [columns, rows] = [charts(result, device), result.rows];
        const head = make("tr", make("th", result.title), ...columns.map(([name]) => make("th", name)));
        const body = rows.map((row) => {
            const cells = columns.map(([name, key, format]) => {
                // Differences are drawn against 1% at least, or the least rounding would fill the bar.
                const full = Math.max(key === "difference" ? 0.01 : 0, ...rows.map((other) => other[key]));
                const bar = make(row.name === "FastNorm off" ? "span.bar.stock" : "span.bar");
                bar.style.width = `${full ? (100 * row[key]) / full : 0}%`;
                const text = make("span.figure", format(row[key]));
                return make("td", make("div.cell", make("span.label", name), make("span.track", bar), text));
            });
            return make("tr", make("th", ...explained(row.name)), ...cells);
        });
        const caption = make("caption", "A shorter bar is better.");
        const notes = rows.filter(({ note }) => note).map(({ name, note }) => make("p.message", `${name}: ${note}.`));
        return make("div.result", make("table.chart", caption, make("thead", head), make("tbody", ...body)), ...notes);
    }

    function describe({ phase, message, model, size, settings, change_since: change }) {
        if (phase !== "done") return message;
        const since = change ? ` There is no recommendation, as ${change}.` : "";
        return `Measured on ${model} at ${size} × ${size}, with the settings “${settings}”.${since}`;
    }

    // Or the WebUI's own Apply settings would store the old values again.
    function showInControls(values) {
        for (const [key, value] of Object.entries(values)) {
            if (typeof opts === "object") opts[key] = value; // in Neo it is no property of `window`
            for (const input of document.querySelectorAll(`#setting_${key} input`)) {
                const differs = input.type === "checkbox" ? input.checked !== value : input.value === value && !input.checked;
                if (differs) input.click();
            }
        }
    }

    class Panel {
        constructor(root) {
            this.drawn = new Map();
            this.status = make("div.status", "Asking the WebUI…");
            this.trouble = make("p.advice");
            this.waiting = make("div");
            this.failures = 0;
            this.size = make("select");
            this.size.setAttribute("aria-label", "Picture size to measure");
            this.start = this.button("Measure on this machine", () => ask(`measurement?size=${this.size.value}`, "PUT"));
            this.stop = this.button("Stop", () => ask("measurement", "DELETE"));
            this.copy = this.button("Copy report", () => this.copyReport(), FIRST_REPORT);
            this.report = Object.assign(make("textarea.report"), { readOnly: true, rows: 8 });
            this.report.setAttribute("aria-label", "Report");
            this.progress = make("progress");
            this.message = make("p.message", HINT);
            this.message.setAttribute("role", "status");
            this.results = make("div");
            this.verdict = make("p.verdict");
            this.apply = this.button("Apply the recommendation", () => ask("recommendation", "PUT").then(showInControls));
            this.failure = make("p.advice");
            const atFirst = [this.trouble, this.failure, this.stop, this.report, this.progress, this.apply];
            for (const element of atFirst) element.hidden = true;
            this.start.disabled = this.size.disabled = true; // until the sizes are known
            const manual = linkToManual("Manual", "panel.md", "What each line of this panel means");
            const controls = make("div.controls", this.start, this.size, this.stop, manual, this.copy);
            root.append(this.trouble, this.status, controls, this.waiting, this.failure, this.report, this.progress, this.message);
            root.append(this.results, this.verdict, this.apply);
        }

        // A failure stays until the next press.
        button(label, action, work) {
            const onclick = async () => {
                this.failure.hidden = true;
                try {
                    await this.showingWork(action(), work);
                } catch (error) {
                    this.failure.textContent = `“${label}” failed (${error.message}).`;
                    this.failure.hidden = false;
                }
                await this.refresh();
            };
            return Object.assign(make("button", label), { type: "button", onclick });
        }

        async showingWork(promise, text = "Waiting for the WebUI…") {
            const sign = make("p.waiting", make("span.spinner"), text);
            const timer = setTimeout(() => this.waiting.append(sign), PATIENCE_MILLISECONDS);
            try {
                return await promise;
            } finally {
                clearTimeout(timer);
                sign.remove();
            }
        }

        complain(error) {
            this.failures += 1;
            this.update(this.trouble, error.message, () => [`The WebUI does not answer (${error.message}).`]);
            this.trouble.hidden = false;
        }

        // Only on a change: redrawing drops the user's selection, and wakes every extension's onUiUpdate.
        update(element, data, draw) {
            const key = JSON.stringify(data);
            if (this.drawn.get(element) !== key) element.replaceChildren(...draw());
            this.drawn.set(element, key);
        }

        async refresh() {
            let state;
            try {
                state = await this.showingWork(ask("state"));
            } catch (error) {
                return this.complain(error);
            }
            const { status, headline, advice, sizes, usual_size: usual, measurement } = state;
            const phase = measurement?.phase;
            const busy = ["waiting", "running", "stopping"].includes(phase);
            this.trouble.hidden = true;
            this.failures = 0;
            this.update(this.status, [status, headline, advice], () => drawStatus(state, this.status.querySelector("details")?.open));
            this.update(this.size, sizes, () => sizes.map((n) => new Option(`${n} × ${n}`, n, false, n === usual)));
            this.start.disabled = this.size.disabled = busy;
            this.stop.hidden = this.progress.hidden = !busy;
            this.apply.hidden = !measurement?.can_apply;
            if (busy) this.size.value = measurement.size;

            const message = measurement ? describe(measurement) : HINT; // there is none after a restart
            const { results = [], recommendation = null, progress = 0 } = measurement ?? {};
            this.progress.value = progress;
            this.update(this.message, message, () => [message]);
            this.update(this.results, results, () => results.map((result) => drawResult(result, status.device)));
            this.update(this.verdict, recommendation, () => [recommendation ?? ""]);
        }

        async copyReport() {
            this.report.value = await ask("report");
            this.report.hidden = false;
            this.report.select();
            // A WebUI reached over plain HTTP, as with --listen, has no navigator.clipboard.
            const written = await navigator.clipboard?.writeText(this.report.value).then(() => true, () => false);
            const copied = written || document.execCommand("copy");
            this.copy.textContent = copied ? "Copied" : "Copy the text below";
            setTimeout(() => (this.copy.textContent = "Copy report"), 3000);
        }
    }

    // Asks only while the panel is in sight. Gradio builds it late, and may build it anew.
    // A request that reaches a restarting A1111 can stop it from adding its API, so each failure doubles the pause.
    async function poll(panel) {
        const root = document.getElementById("fastnorm-panel");
        try {
            if (root?.offsetParent && !document.hidden) {
                if (!root.hasChildNodes()) panel = new Panel(root);
                await panel.refresh();
            }
        } finally {
            setTimeout(poll, Math.min(POLL_MILLISECONDS * 2 ** (panel?.failures ?? 0), LONGEST_POLL_MILLISECONDS), panel);
        }
    }

    poll();
})();
