"""A program written against a release keeps working (see docs/reference/formats.md)."""

from tests.formats.public import current, pinned


def test_no_public_name_flag_or_key_has_gone_or_changed():
    assert sorted(pinned() - current()) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(current() - pinned()) == [], "make it private, or run `python -m tests.formats.public`"
