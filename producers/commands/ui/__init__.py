"""`labq ui`: a live page for all of this user's runs. The page itself is in results/page/."""

from __future__ import annotations

import click


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Default: 8642, or any free one.")
@click.option("--address", metavar="ADDRESS", default="127.0.0.1", show_default=True, help="Where to listen.")
def ui(port: int | None, address: str) -> None:
    """Serve a live page for all your runs, and print its address.

    The address holds a token, which is new at each start. Whoever has it can
    see your runs, and cancel or resume them as you.

    \b
      labq ui
      labq ui --port 9000
    """
    from producers.commands.ui.server import serve  # `labq --help` need not wait for Tornado and NumPy

    serve(address, port)
