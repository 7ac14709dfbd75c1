"""Configs: reading them with positions, checking them, and the steps that turn one into a plan.

Any format starts from `load`, whose `Document` can point at the line of a key. A native config is then `validate`d
against a subclass of `schema.Common`, and `common.Project` resolves the keys that all configs share.
"""

from producers.config.document import Document, Node, suggest
from producers.config.messages import validate
from producers.config.overrides import load, parse_value

__all__ = ["Document", "Node", "load", "parse_value", "suggest", "validate"]
