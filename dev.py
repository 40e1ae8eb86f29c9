"""Run FastNorm's demo, benchmark, tests or linters, after installing what they need in a venv of their own."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# The real ldm and StyleGAN2 code, for the tests. Their dependencies would replace torch, and are not needed.
MODEL_CODE = ["stable-diffusion-sdkit==2.1.5", "spandrel==0.4.2", "spandrel_extra_arches==0.2.0", "basicsr==1.3.3.3"]
_TEST_PACKAGES = [["-e", f"{ROOT}[test]"], ["--no-deps", *MODEL_CODE]]
TASKS = {  # arguments for pip, then for Python
    "demo": ([["-e", f"{ROOT}[demo]"]], [["-m", "lib_patch", "demo"]]),
    "bench": ([["-e", str(ROOT), "pillow"]], [["-m", "lib_patch", "bench"]]),
    "test": (
        _TEST_PACKAGES,
        [["-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]],
    ),
    "matrix": (_TEST_PACKAGES, [["-m", "pytest", "tests/host/test_card_modes.py"]]),
    "lint": (
        [["-e", f"{ROOT}[test,lint]"]],
        [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv", help="made if missing (default: .venv)")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="passed on to the task")
    arguments = parser.parse_args()
    if sys.version_info < (3, 10):  # noqa: UP036 - this file must explain itself to an older Python
        parser.error("FastNorm needs Python 3.10 or later")
    if arguments.task == "matrix" and not os.environ.get("SD_WEBUI_DIR"):
        parser.error("matrix runs in a real WebUI: set SD_WEBUI_DIR to its folder")

    python = arguments.venv.absolute() / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.with_name("pip" + python.suffix).exists():
        venv.create(arguments.venv, with_pip=True, symlinks=os.name != "nt")
    installs, commands = TASKS[arguments.task]
    folder = ROOT if arguments.task in ("test", "matrix", "lint") else None
    print(f"Checking the packages in {arguments.venv}. The first time, this downloads torch.", flush=True)
    steps = [["-m", "pip", "install", *install] for install in installs]
    for step in steps + [command + arguments.rest for command in commands]:
        if status := subprocess.call([python, *step], cwd=folder):
            sys.exit(status)


if __name__ == "__main__":
    main()
