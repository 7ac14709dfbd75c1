"""The mail that tells how a run ended (see docs/howto/mail.md)."""

from __future__ import annotations

import gzip
import socket
from collections.abc import Iterable, Sequence
from email import policy
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from html import escape
from itertools import islice
from pathlib import Path

from labq.model.states import State
from labq.model.text import encodable, shorten, spell_seconds
from results.counts import spell_counts, verdict_of
from results.failures import error_report
from results.kinds import RunKind
from results.notices import warnings_of
from results.tables.stored import Table
from results.tables.text import TextTable

MAX_ROWS = 50
MAX_EXTRA_TABLES = 20
MAX_ERROR_CHARS = 20_000
MAX_ATTACHMENT_BYTES = 2_000_000  # two of them, encoded, stay well under the 10 MB that many servers allow

_HEADLINES = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "CANCELLED"}
_CELL_STYLE = "padding:3px 10px;text-align:left;border-bottom:1px solid #ccc;white-space:nowrap"


def compose(kind: RunKind, seconds: float) -> EmailMessage:
    """The whole message but for its sender and recipients."""
    view = kind.view
    run, outcomes, counts = view.run, view.outcomes, view.counts()
    verdict = verdict_of(counts)
    subject = f"{_HEADLINES[verdict]}: {shorten(view.label, 150)}"
    facts = [f"Jobs: {spell_counts(counts)}", f"Time taken: {spell_seconds(seconds)}", f"Run directory: {run.path}"]
    if reason := next((o.cause for o in outcomes.values() if o.state is State.CANCELLED and o.cause), None):
        facts.append(f"Cancelled: {shorten(reason, 300)}")
    if verdict != "succeeded":
        facts.append("`labq resume` on that directory runs what has not succeeded.")
    facts += warnings_of(view)
    extra = dict(islice(kind.extra_tables().items(), MAX_EXTRA_TABLES))
    files = {path: _attachment(path) for path in (run.summary_csv, run.results_csv, *extra) if path.is_file()}
    facts += [f"{path.name} is too large to attach." for path, packed in files.items() if not packed]
    summary = kind.table(MAX_ROWS)
    tables = [summary, *map(_as_text_table, extra, extra.values())] if summary else []
    errors = error_report(run, view.jobs, outcomes)
    if len(errors) > MAX_ERROR_CHARS:
        errors = f"{errors[:MAX_ERROR_CHARS]}\n... the rest is in {run.error_file}"

    message = EmailMessage(policy.SMTP.clone(cte_type="7bit"))  # not every relay carries eight bits
    # The mail library would decode "=?...?=" in a name, to anything at all, line breaks included.
    message["Subject"] = encodable(f"[labq] {subject}").replace("=?", "= ?")
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = make_msgid("labq", socket.gethostname())
    message["Auto-Submitted"] = "auto-generated"  # so that no out-of-office reply comes back
    sections = [subject, "\n".join(facts), *(table.as_text() for table in tables), errors]
    message.set_content(encodable("\n\n".join(filter(None, sections))))
    message.add_alternative(encodable(_html(subject, facts, tables, errors)), subtype="html")
    for name, data in filter(None, files.values()):
        if name.endswith(".gz"):
            message.add_attachment(data, "application", "gzip", filename=name)
        else:
            message.add_attachment(data, "text", "csv", filename=name, params={"charset": "utf-8"})
    return message


def _as_text_table(path: Path, table: Table) -> TextTable:
    """For a table whose first column names the rows. The file's name heads that column."""
    name, *numbers = table.columns
    rows = [[row[name], *("-" if row[c] is None else f"{row[c]:.2f}" for c in numbers)] for row in table.rows]
    return TextTable([path.stem, *numbers], rows)


def _attachment(path: Path) -> tuple[str, bytes] | None:
    """A file's name and bytes, compressed if they have to be. None if that is not enough."""
    size = path.stat().st_size
    if size <= MAX_ATTACHMENT_BYTES:
        return path.name, path.read_bytes()
    if size > 20 * MAX_ATTACHMENT_BYTES:
        return None
    data = gzip.compress(path.read_bytes(), compresslevel=6)
    return (f"{path.name}.gz", data) if len(data) <= MAX_ATTACHMENT_BYTES else None


def _html(subject: str, facts: Sequence[str], tables: Sequence[TextTable], errors: str) -> str:
    parts = [f"<h2>{escape(subject)}</h2>", f"<p>{'<br>'.join(map(escape, facts))}</p>"]
    for table in tables:
        rows = [_row("th", table.header), *(_row("td", row) for row in table.rows)]
        parts += ['<table style="border-collapse:collapse">', *rows, "</table>"]
        parts += [f"<p>{escape(note)}</p>" for note in table.notes()]
    if errors:
        parts.append(f'<pre style="white-space:pre-wrap">{escape(errors)}</pre>')
    return "\n".join(["<!DOCTYPE html>", '<html><body style="font-family:sans-serif">', *parts, "</body></html>"])


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="{_CELL_STYLE}">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"
