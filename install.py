"""Run by the WebUI at each start. Adds Numba if it is missing; stock A1111 already has it."""

from importlib import metadata

import launch


def install() -> None:
    if launch.args.skip_install or launch.is_installed("numba"):
        return
    # Numba needs only llvmlite and numpy. The pin makes pip choose a Numba that suits the host's numpy.
    try:
        launch.run_pip(f"install numba numpy=={metadata.version('numpy')}", "Numba for FastNorm")
    except (RuntimeError, metadata.PackageNotFoundError):
        print("FastNorm: Numba could not be installed, so CPU runs use torch's own group norm.")


install()
