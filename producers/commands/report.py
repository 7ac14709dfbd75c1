"""`labq report`: the table for a paper."""

from __future__ import annotations

import sys
from typing import Any

import click

from labq.errors import BadInput
from producers.commands.querying import listed, query_of, query_options, say_warnings, views_of
from results.analysis.pivot import check_labels
from results.analysis.statistics import SPREADS
from results.kinds import kind_of
from results.tables.contrasts import notes_on_tests
from results.tables.markup import FORMATS, latex_document
from results.tables.pivoted import PARTS, PaperTable, TableOptions
from results.tables.plain import render_report, render_rows

# With none of these, every point of every run is shown.
_SHAPING = ("rows", "columns", "where", "select", "rename", "order", "against", "spread", "no_average", "only")


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("-f", "--format", "form", type=click.Choice(FORMATS), default="markdown", show_default=True)
@click.option("--rows", metavar="NAME", multiple=True, help="A parameter, dataset or run. Repeatable.")
@click.option("--columns", metavar="NAME", multiple=True, help="The same, across. Default: the datasets.")
@query_options()
@click.option("--against", metavar="VALUE", help="Test each row against this one, and mark those that differ.")
@click.option("--paired", is_flag=True, help="Test seed against seed, and not by Welch's test.")
@click.option("--spread", type=click.Choice(list(SPREADS)), help="Deviation, standard error or 95% interval.")
@click.option("--no-average", is_flag=True, help="Leave out the average over the datasets.")
@click.option("--only", type=click.Choice(PARTS), help="Print just the table, the chosen parameters or the tests.")
@click.option("--digits", metavar="N", type=click.IntRange(0, 15), help="Decimals. Default: to suit each metric.")
@click.option("--standalone", is_flag=True, help="Print a whole LaTeX document.")
def report(runs: tuple[str, ...], form: str, digits: int | None, standalone: bool, **options: Any) -> None:
    """Print a table of one run or several.

    RUN is a run directory, or its number or name under the output root.

    \b
      labq report 3
      labq report 3 5 --rows method --select val -m test --against erm
      labq report 3 5 --format latex --metric H > table.tex
    """
    if standalone and form != "latex":
        raise BadInput("--standalone goes with --format latex.")
    if options["paired"] and not options["against"]:
        raise BadInput("--paired goes with --against.")
    if options["only"] and form == "csv":
        raise BadInput("--only goes with Markdown and LaTeX. CSV is one table, which holds all three.")
    rows, columns = listed(options["rows"]), listed(options["columns"])
    query, views = query_of(options, rows=rows, columns=columns, average=not options["no_average"]), views_of(runs)
    kinds, remarks = {name: kind_of(view) for name, view in views.items()}, []
    if any(options[name] for name in _SHAPING):
        style = TableOptions(options["against"], options["paired"], options["spread"] or "std", digits)
        table = PaperTable(views, query, style)
        check_labels(table.pivot.experiment, [*query.rename, *query.order])
        text, remarks = table.render(form, [options["only"]] if options["only"] else ()), table.pivot.remarks()
        if form != "markdown" or options["only"] not in (None, "table"):  # or they stand in plain sight already
            remarks += [*table.pivot.caveats(), *notes_on_tests(table.contrasts)]
    elif not query.metrics and not any(kind.compares_points for kind in kinds.values()):
        text = render_rows([{"run": name, **kind.totals()} for name, kind in kinds.items()], form)
    else:
        text = render_report(views, form, query.metrics, digits, query.maximize)
    say_warnings(views, remarks)
    sys.stdout.write(latex_document(text) if standalone else text)
