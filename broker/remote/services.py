"""All that a host may ask of its hub."""

from __future__ import annotations

from broker.ledger import Ledger
from broker.remote.environments.serving import Environments
from broker.remote.files.serving import Files
from broker.remote.wire import Handler


def handlers(ledger: Ledger) -> dict[str, Handler]:
    return {**Environments(ledger.entry).handlers(), **Files(ledger).handlers()}
