"""The command line, which needs no WebUI: python -m lib_patch demo | bench | doctor | compile."""

import argparse
import io
import sys
from collections.abc import Sequence

from . import bench, compile_kernels, demo, doctor
from .arguments import UsageError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m lib_patch", description="FastNorm without a WebUI.")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, command in {"demo": demo, "bench": bench, "doctor": doctor, "compile": compile_kernels}.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # piped on Windows, it cannot spell every folder's name
    try:
        arguments.run(arguments)
    except UsageError as error:
        parser.exit(2, f"{parser.prog} {arguments.command}: error: {error}\n")
