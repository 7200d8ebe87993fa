"""For a module that alters streamsrv and then runs as its command."""

import sys

import streamsrv.cli
from streamsrv.server.service import workerprocess


def main(*own_arguments):
    """Run the command, with workers that run the same module with the same alterations."""
    module = sys.modules["__main__"].__spec__.name
    workerprocess.COMMAND = [sys.executable, "-m", module, *own_arguments]
    streamsrv.cli.main(prog_name="streamsrv")
