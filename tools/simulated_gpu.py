"""Run a Python program, such as a WebUI's launch.py, on the simulated GPU, which computes in host memory."""

import argparse
import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from support import simulated_gpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=simulated_gpu.CARDS, default="RTX 3060")
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--unchecked", action="store_true", help="leave out FastNorm's self-check")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="its file, then its arguments")
    arguments = parser.parse_args()
    simulated_gpu.install(arguments.card, arguments.gigabytes, not arguments.unchecked)
    sys.argv = arguments.program
    sys.path[:3] = [str(Path(sys.argv[0]).resolve().parent)]  # as Python would have it
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
