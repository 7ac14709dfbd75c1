"""Joining assets/ into one file: with a run's data for report.html, and without for `labq ui`."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import labq
from results.page.encoding import encode

FORMAT_VERSION = 2
GENERATOR = f'<meta name="generator" content="labq {labq.__version__}, format {FORMAT_VERSION}">'

_ASSETS = Path(__file__).with_name("assets")
# They share one scope, in this order.
_SHARED = (
    "dom",
    "address",
    "widgets",
    "model",
    "filter",
    "grid",
    "results",
    "failures",
    "plot",
    "curves",
    "analysis",
    "job",
    "run",
)
_LIVE = ("fetching", "runs", "files", "paper", "machines", "actions", "app")
_REPORT = ("embedded", "app")


def render(parts: Mapping[str, object]) -> str:
    """report.html. Each part stands on a line of its own."""
    data = "".join(f"{_opening(name)}{encode(part).decode()}</script>\n" for name, part in parts.items())
    top, bottom, _ = _frame(is_live=False)
    return top + data + bottom


def live_page() -> tuple[str, str]:
    """The page, which holds nothing of anybody's, and its Content-Security-Policy."""
    top, bottom, policy = _frame(is_live=True)
    return top + bottom, policy


def part_of(report: str, name: str) -> str | None:
    """The JSON of one part of a report.html, if this release wrote it."""
    if GENERATOR not in report[:2000]:
        return None
    return report.partition(_opening(name))[2].partition("</script>")[0] or None


def _opening(name: str) -> str:
    return f'<script type="application/json" id="data-{name}">'


@cache
def _frame(*, is_live: bool) -> tuple[str, str, str]:
    def read(name: str) -> str:
        return (_ASSETS / name).read_text("utf-8")

    own = "\n".join(read(f"{name}.js") for name in (*_SHARED, *(_LIVE if is_live else _REPORT)))
    script = (
        f'/* uPlot\n{read("uplot/LICENSE")}*/\n{read("uplot/uPlot.iife.min.js")}\n(() => {{\n"use strict";\n{own}}})();'
    )
    style = read("uplot/uPlot.min.css") + "\n" + read("style.css")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; base-uri 'none'; form-action 'none'"
    )
    policy += "; require-trusted-types-for 'script'"  # so that no text can become markup, even by a mistake
    policy += "; img-src data:; connect-src 'self'" if is_live else "; img-src data:"
    top = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
{GENERATOR}
<link rel="icon" href="data:,">
<title>labq</title>
<style>{style}</style>
</head>
<body>
<div id="app"></div>
<noscript>This page needs JavaScript. The same numbers are in the run's summary.csv and results.csv.</noscript>
"""
    return top, f"<script>{script}</script>\n</body>\n</html>\n", policy


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
