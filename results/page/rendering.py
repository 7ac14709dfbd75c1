"""Filling the templates. Each is compiled when a page first has its section."""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import labq
from results.page import charts, timeline

if TYPE_CHECKING:
    from jinja2 import Environment

FORMAT_VERSION = 1

_TEMPLATES = Path(__file__).with_name("templates")


def render(**sections: Any) -> str:
    return _environment().get_template("page.html.j2").render(sections)


@cache
def _environment() -> Environment:
    import jinja2  # not before it is needed: the consumer's start is on a run's way
    from markupsafe import Markup

    sources = {path.name: path.read_text("utf-8") for path in _TEMPLATES.glob("*.j2")}
    environment = jinja2.Environment(
        loader=jinja2.DictLoader(sources),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,
    )
    style, script = sources["style.css.j2"], sources["script.js.j2"]
    policy = f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}"
    environment.filters["count"] = "{:,}".format
    environment.globals.update(
        style=Markup(style),
        script=Markup(script),
        policy=Markup(f"{policy}; base-uri 'none'; form-action 'none'"),
        version=labq.__version__,
        format_version=FORMAT_VERSION,
        box=charts,
        strip=timeline,
    )
    return environment


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
