import multiprocessing
import sys

from tests.workers.bench import bench  # noqa: F401

# The tests give closures to their processes. Those that are about another start method name it.
if sys.version_info >= (3, 14):
    multiprocessing.set_start_method("fork", force=True)
