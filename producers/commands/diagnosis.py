"""What each check of `labq doctor` gives."""

from __future__ import annotations

from dataclasses import dataclass

OK, WARN, FAIL = "ok", "warn", "FAIL"


@dataclass(frozen=True)
class Diagnosis:
    grade: str
    subject: str
    text: str
    remedy: str = ""
