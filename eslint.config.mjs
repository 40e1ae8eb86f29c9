import js from "@eslint/js";
import globals from "globals";

const HTML_SINKS = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

export default [
    { ignores: [".venv*/", "build/"] },
    js.configs.recommended,
    {
        files: ["javascript/*.js", "lib_patch/comfy/web/*.js"],
        languageOptions: { sourceType: "script", globals: globals.browser },
        rules: {
            eqeqeq: "error",
            "no-implicit-globals": ["error", { lexicalBindings: true }], // every extension shares the page
            "no-restricted-properties": ["error", ...HTML_SINKS.map((property) => ({ property }))],
            "prefer-const": "error",
        },
    },
    { files: ["lib_patch/comfy/web/*.js"], languageOptions: { sourceType: "module" } },
];
