"""The runner's entry point. Any Python can parse it, so that one which is too old can say so."""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        os.write(0, ("too_old " + sys.version.split()[0] + "\n").encode())
        sys.exit(1)
    # This folder becomes a package of its own, since `workers` is not to be imported here.
    package = sys.modules["labq_runner"] = type(sys)("labq_runner")
    package.__path__ = [sys.path.pop(0)]
    __import__("labq_runner.supervisor").supervisor.main()
