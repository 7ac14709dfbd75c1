"""Two Unix accounts, each with a whole cluster of her own, whose workers meet at the cards of the same three hosts."""

import os
import shutil
from contextlib import contextmanager

from tests.accounts import Accounts
from tests.chaos.cluster import SharedCluster


class OwnCluster(SharedCluster):
    """It lives in her home, and every process of it is hers."""

    def __init__(self, account):
        super().__init__(account.home)
        self._account, self.prefix = account, account.prefix
        self.hardware = account.home.parent
        self.env |= {name: account.env[name] for name in ("HOME", "USER", "LOGNAME")} | {"LABQ_USER": account.name}

    def spawn(self, *argv, cwd=None, **env):
        os.chown(cwd or self.dir, self._account.uid, self._account.uid)  # root has made it for her
        return super().spawn(*argv, cwd=cwd, **env)


@contextmanager
def two_accounts(root):
    """Their homes go with them, so `root` gets a copy."""
    with Accounts("ada", "bob") as accounts:
        accounts.root.chmod(0o1777)  # for each host's meeting place
        try:
            yield [OwnCluster(account) for account in accounts.values()]
        finally:
            for name, account in accounts.items():
                shutil.move(account.home, root / name)
