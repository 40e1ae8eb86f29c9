"""Add --force-fp16 to the WebUI's flags. The WebUI runs this file before torch is imported."""

import argparse
import contextlib


def preload(parser: argparse.ArgumentParser) -> None:
    with contextlib.suppress(argparse.ArgumentError):  # the host, or an earlier call, has added it
        parser.add_argument(
            "--force-fp16",
            action="store_true",
            help="FastNorm: turn on its half mode, whatever that setting says",
        )
        parser.set_defaults(fastnorm_added_its_flag=True)  # a host that has the flag acts on it by itself
