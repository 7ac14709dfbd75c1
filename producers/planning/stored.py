"""Planning a run's own config.yaml, for a resume that names no config."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from labq.errors import BadInput
from producers.config import Document, load
from producers.config.overrides import override
from producers.planning.kinds import plan_document
from producers.planning.project import literal_secrets
from producers.submission import Submission
from results.rundir import RunDir


def plan_stored(run: RunDir, overrides: Sequence[str], *, check_files: bool) -> Submission:
    """The passwords that the stored config lacks come from the one that it was made from."""
    stored = load(run.config, is_stored=True)
    root, path, saved = stored.root, None, None
    with suppress(BadInput):
        if spelt := run.read_info()["config"]:
            original = load(spelt)
            path, saved = original.path, original.as_saved
            for key in literal_secrets(original.root):
                if (secret := original.find(key)) and _takes(stored, original, key):
                    root = root.put(key, secret)
    document = Document(override(root, overrides), path or stored.path, saved)
    return plan_document(document, kind=run.read_plan()[0].kind, check_files=check_files)


def _takes(stored: Document, original: Document, key: tuple[str, str]) -> bool:
    """A mail password goes only to the server that it was meant for."""
    if key[0] == "env":
        return stored.find(key) is not None
    hosts = [node and node.value() for node in (each.find(["mail", "host"]) for each in (stored, original))]
    return hosts[0] is not None and hosts[0] == hosts[1]
