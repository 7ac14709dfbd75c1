"""`labq plot`: a figure for a paper, with its numbers beside it."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from labq.errors import BadInput
from producers.commands.querying import listed, query_of, query_options, say_warnings, views_of
from results.analysis.pivot import check_labels
from results.analysis.statistics import SPREADS
from results.figures.options import COLUMN_INCHES, FigureOptions


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="figure.pdf",
    show_default=True,
    help="A .pdf, .svg or .png file. The numbers go beside it, as .csv.",
)
@click.option("--by", metavar="NAME", multiple=True, help="A line for each value. Default: what varies.")
@click.option("--panels", metavar="NAME", multiple=True, help="A panel for each value, and for each dataset.")
@click.option("--x", metavar="NAME", help="Draw the result against this parameter, and not curves over steps.")
@query_options()
@click.option("--spread", type=click.Choice(list(SPREADS)), default="std", help="The band. Default: the deviation.")
@click.option("--smooth", metavar="N", default=1, help="Average each seed's curve over N values.")
@click.option("--width", metavar="INCHES", default=COLUMN_INCHES, show_default=True)
@click.option("--height", metavar="INCHES", type=float, help="Default: what the panels need.")
@click.option("--log-x/--no-log-x", default=None, help="Default: where a parameter's values ask for it.")
@click.option("--log-y", is_flag=True, help="A logarithmic y axis.")
@click.option("--xlim", metavar="LOW,HIGH", help="Either may be empty.")
@click.option("--ylim", metavar="LOW,HIGH", help="The same, for y.")
@click.option("--xlabel", metavar="TEXT")
@click.option("--ylabel", metavar="TEXT")
@click.option("--share-y", is_flag=True, help="One range for all the panels of a metric.")
def plot(runs: tuple[str, ...], output: Path, **options: Any) -> None:
    """Draw mean curves over seeds, or a metric against a parameter.

    RUN is a run directory, or its number or name under the output root.

    \b
      labq plot 3 5 -m val --by method --select val -o curves.pdf
      labq plot 3 -m val --x lr --by method -o sensitivity.pdf
    """
    from results.figures.figure import FORMATS, PaperFigure  # `labq --help` need not wait for NumPy

    if (form := output.suffix[1:].lower()) not in FORMATS:
        raise BadInput(f"The name of the figure gives its format. End {output.name} in .pdf, .svg or .png.")
    style = FigureOptions(**{each.name: options[each.name] for each in fields(FigureOptions)})
    query, views = query_of(options, rows=listed(options["by"]), columns=listed(options["panels"])), views_of(runs)
    figure = PaperFigure(views, query, style)
    check_labels(figure.pivot.experiment, [*query.rename, *query.order])
    numbers = output.with_suffix(".csv")
    if numbers.exists() and not _is_of_a_figure(numbers):
        raise BadInput(f"The figure's numbers would replace {numbers}, which is something else. Give -o another name.")
    files = {output: figure.render(form), numbers: figure.csv().encode(errors="backslashreplace")}
    output.parent.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.write_bytes(content)
    say_warnings(views, [*figure.notes(), *figure.caveats(), *figure.pivot.remarks()])
    click.echo("\n".join(map(str, files)))


def _is_of_a_figure(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100_000).rstrip().endswith(b",low,high,n,n_planned")
