"""The submitting side: `config` reads, `planning` plans, `submitting` starts a run, and `following` looks at it.

Public: the `labq` command, `python -m producers.grid`, `.record` and `.train`, and from Python `submit`,
`submit_function`, `load` and the `Run` that they return, with its `Status`. Every module's own names are private.
"""

from __future__ import annotations

TYPE_CHECKING = False  # without importing anything that a file in the user's folder could shadow
if TYPE_CHECKING:
    from producers.api import Run, Status, load, submit, submit_function

__all__ = ["Run", "Status", "load", "submit", "submit_function"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'producers' has no attribute {name!r}")
    from producers.shadowing import own_packages

    with own_packages():
        from producers import api
    globals().update({each: getattr(api, each) for each in __all__})
    return globals()[name]
