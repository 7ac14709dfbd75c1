"""Configs: reading them with positions, and checking their keys. Private, though the keys are public.

Any format starts from `load`, whose `Document` can point at the line of a key. A native config is then `validate`d
against a subclass of `schema.Common`.
"""

from producers.config.document import Document, Node
from producers.config.messages import validate
from producers.config.overrides import load, parse_value

__all__ = ["Document", "Node", "load", "parse_value", "validate"]
