// Draws the panel in Settings > FastNorm from what lib_patch/webui/panel.py reports.
// Everything from the server goes in as text nodes: a model's name or an error may look like HTML.
(() => {
    "use strict";

    const POLL_MILLISECONDS = 700;
    const HINT = "Measuring times one UNet step and one VAE decode, off and on. Your settings stay as they are.";
    const BACKENDS = {
        cuda: "FastNorm's CUDA kernel",
        cpu: "FastNorm's CPU kernel",
        naive: "plain torch operations",
        torch: "torch's own kernel",
    };
    const CHARTS = [
        ["Time", "seconds", (s) => (s < 1 ? `${(s * 1e3).toPrecision(3)} ms` : `${s.toPrecision(3)} s`)],
        ["Peak memory, besides weights", "peak_bytes", bytes],
        ["Difference from off", "difference", (share) => (share === null ? "NaN" : percent(share))],
    ];

    function bytes(count) {
        return count < 999.5e6 ? `${(count / 1e6).toPrecision(3)} MB` : `${(count / 1e9).toPrecision(3)} GB`;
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

    async function ask(path, method = "GET") {
        const reply = await fetch(`./fastnorm/panel/${path}`, { method, cache: "no-store" });
        if (!reply.ok) throw new Error(`HTTP ${reply.status}`);
        return reply.json();
    }

    function drawStatus(status, advice) {
        const swapped = status.norms.unet + status.norms.vae > 0;
        const idle = status.model ? "On, but nothing is swapped" : "On, waiting for a model";
        const headline = swapped ? "On" : status.enabled ? idle : "Off";
        const part = (name) => `${status.norms[name]} norms swapped, ${status.dtypes[name] ?? "not loaded"}`;
        const facts = [
            ["Model", status.model ?? "none loaded"],
            ["UNet", part("unet")],
            ["VAE", part("vae")],
            ["Backend", `${BACKENDS[status.backend] ?? "the WebUI's own"}, on ${status.device}`],
            ["Layout", status.channels_last ? "channels-last" : "the WebUI's own"],
        ];
        if (status.packed_bytes) facts.push(["Packed weights", bytes(status.packed_bytes)]);
        return [
            make("h3.headline", make(swapped ? "span.lamp.lit" : "span.lamp"), headline),
            make("dl.facts", ...facts.map(([name, value]) => make("div", make("dt", name), make("dd", value)))),
            ...advice.map(({ text, remedy }) => make("p.advice", make("strong", text), " ", remedy)),
        ];
    }

    function drawResult({ title, rows, verdict }) {
        const head = make("tr", make("th", title), ...CHARTS.map(([name]) => make("th", name)));
        const body = rows.map((row, index) => {
            const cells = CHARTS.map(([, key, format]) => {
                // Differences are drawn against 1% at least, or the least rounding would fill the bar.
                const full = Math.max(key === "difference" ? 0.01 : 0, ...rows.map((other) => other[key]));
                const bar = make(index ? "span.bar" : "span.bar.stock");
                bar.style.width = `${full ? (100 * row[key]) / full : 0}%`;
                return make("td", make("div.cell", make("span.track", bar), make("span.figure", format(row[key]))));
            });
            return make("tr", make("th", row.name), ...cells);
        });
        const table = make("table.chart", make("thead", head), make("tbody", ...body));
        return make("div.result", table, make("p.verdict", verdict));
    }

    class Panel {
        constructor(root) {
            this.drawn = new Map();
            this.status = make("div.status", "Asking the WebUI…");
            this.trouble = make("p.advice");
            this.size = make("select");
            this.size.setAttribute("aria-label", "Picture size to measure");
            this.start = this.button("Measure on this machine", () => ask(`measurement?size=${this.size.value}`, "PUT"));
            this.stop = this.button("Stop", () => ask("measurement", "DELETE"));
            this.copy = this.button("Copy report", () => this.copyReport());
            this.report = Object.assign(make("textarea.report"), { readOnly: true, rows: 8 });
            this.report.setAttribute("aria-label", "Report");
            this.progress = make("progress");
            this.message = make("p.message", HINT);
            this.message.setAttribute("role", "status");
            this.results = make("div");
            for (const element of [this.trouble, this.stop, this.report, this.progress]) element.hidden = true;
            this.start.disabled = this.size.disabled = true; // until the sizes are known
            const controls = make("div.controls", this.start, this.size, this.stop, this.copy);
            root.append(this.trouble, this.status, controls, this.report, this.progress, this.message, this.results);
        }

        button(label, action) {
            const onclick = () => action().then(() => this.refresh(), (error) => this.complain(error));
            return Object.assign(make("button", label), { type: "button", onclick });
        }

        complain(error) {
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
                state = await ask("state");
            } catch (error) {
                return this.complain(error);
            }
            const { status, advice, sizes, usual_size: usual, measurement } = state;
            const phase = measurement?.phase;
            const busy = ["waiting", "running", "stopping"].includes(phase);
            this.trouble.hidden = true;
            if (status) this.update(this.status, [status, advice], () => drawStatus(status, advice));
            this.update(this.size, sizes, () => sizes.map((n) => new Option(`${n} × ${n}`, n, false, n === usual)));
            this.start.disabled = this.size.disabled = busy;
            this.stop.hidden = this.progress.hidden = !busy;
            if (!measurement) return;

            const { model, size, results } = measurement;
            const message = phase === "done" ? `Measured on ${model} at ${size} × ${size}.` : measurement.message;
            this.progress.value = measurement.progress;
            this.update(this.message, message, () => [message]);
            this.update(this.results, results, () => results.map(drawResult));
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
    async function poll(panel) {
        const root = document.getElementById("fastnorm-panel");
        try {
            if (root?.offsetParent && !document.hidden) {
                if (!root.hasChildNodes()) panel = new Panel(root);
                await panel.refresh();
            }
        } finally {
            setTimeout(poll, POLL_MILLISECONDS, panel);
        }
    }

    poll();
})();
