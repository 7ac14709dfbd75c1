"""Where the `labq` command and `python -m producers.<kind>` begin."""

from __future__ import annotations

import os
import sys


def main(command: str | None = None) -> None:
    # `python -m`, or PYTHONPATH=., puts the user's folder first. Nothing in it is meant for this process.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry or ".") != os.path.realpath(".")]
    from producers.shadowing import own_packages

    own_packages().__enter__()
    from producers import cli

    cli.main(command)
