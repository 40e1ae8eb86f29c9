// The switch in ComfyUI's Settings, and the line on each of our nodes. The server keeps both: see switch.py and lines.py.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NODES = ["FastNormModel", "FastNormVAE", "FastNormUpscale"];
const LINE_HEIGHT = 52;
const elements = new WeakMap();
let latestRequest = 0;

// Yields each node with the id that it has in a run, which inside a subgraph is a path such as "3:5".
function* nodesIn(graph, prefix = "") {
    for (const node of graph.nodes) {
        yield [prefix + node.id, node];
        if (node.subgraph) yield* nodesIn(node.subgraph, `${prefix}${node.id}:`);
    }
}

async function showLines() {
    const request = ++latestRequest;
    const workflow = app.rootGraph.id;
    const response = await api.fetchApi(`/fastnorm/lines?workflow=${encodeURIComponent(workflow)}`);
    const lines = await response.json();
    if (request !== latestRequest || workflow !== app.rootGraph.id) return;
    for (const [id, node] of nodesIn(app.rootGraph)) {
        const element = elements.get(node);
        if (element) element.textContent = element.title = lines[id] ?? "";
    }
}

app.registerExtension({
    name: "FastNorm",
    settings: [
        {
            id: "FastNorm.EveryWorkflow",
            category: ["FastNorm", "FastNorm", "EveryWorkflow"],
            name: "Use FastNorm in every workflow",
            tooltip:
                "ComfyUI's own samplers, VAE nodes and model upscaler run on FastNorm, with no node of FastNorm's " +
                "in the workflow. It needs no restart. After a change, the next run loads its models again.",
            type: "boolean",
            defaultValue: false,
        },
    ],
    setup() {
        for (const event of ["fastnorm.lines", "execution_start", "reconnected"]) api.addEventListener(event, showLines);
    },
    nodeCreated(node) {
        if (!NODES.includes(node.comfyClass)) return;
        const element = document.createElement("div");
        element.className = "fastnorm-line";
        element.style.cssText = "font: 11px/1.3 sans-serif; color: var(--input-text); overflow-y: auto";
        const options = { serialize: false, margin: 6, getMinHeight: () => LINE_HEIGHT };
        node.addDOMWidget("last run", "fastnorm-line", element, options).serialize = false;
        node.setSize([Math.max(node.size[0], 300), node.computeSize()[1]]);
        elements.set(node, element);
    },
    afterConfigureGraph() {
        showLines();
    },
});
