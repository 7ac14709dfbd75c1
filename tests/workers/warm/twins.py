"""Runs one program cold and warm, and compares what came of it."""

import shutil
from typing import NamedTuple

from tests.workers.bench import Bench

# Does on import what torch does: reads and sets variables, adds a filter, and brings other modules along.
HEAVY = """
    import logging, multiprocessing, os, queue, statistics, tempfile, warnings
    import helper
    MODE = os.environ.get("HEAVY_MODE", "plain")
    THREADS = os.environb.get(b"OMP_NUM_THREADS")  # unseen, as by native code
    TEMP = tempfile.gettempdir()
    os.environ["HEAVY_CACHE"] = "exported"
    warnings.filterwarnings("ignore", "known to heavy")
    try:
        import plugin
    except ImportError:
        plugin = None
    class Model:
        pass
    registry = []
"""
HELPER = """
    import os
    COLOUR = os.environ.get("COLOUR"), dict(os.environ).get("HELPER_A"), os.environ.copy().get("HELPER_B")
    ALL = [value for name, value in os.environ.items() if name.startswith("HELPER_")]
"""


class Seen(NamedTuple):
    code: int
    log: str
    files: dict


class Twins(Bench):
    def __init__(self, root):
        super().__init__(root)
        self.run_key = str(root)
        self.site = root / "site-packages"
        self.env = {"PYTHONPATH": str(self.site), "LABQ_PRELOAD": "heavy heavy.late other"}
        self.ended = None  # the latest job's Exit
        self.install("heavy/__init__.py", HEAVY)
        self.install("heavy/late.py", "import os; LEVEL = os.environ.get('LATE_LEVEL')")
        self.install("helper.py", HELPER)

    def install(self, name, text):
        self.write(name, text, self.site)

    def begin(self, *words, env=None, **changes):
        """Start `python WORDS`, by default job.py, with an empty {out}."""
        shutil.rmtree(self.job.out, ignore_errors=True)
        self.job.out.mkdir(parents=True)
        return self.start(argv=[self.python, *(words or ["job.py"])], env=self.env | (env or {}), **changes)

    def see(self, *words, **changes):
        self.ended = self.begin(*words, **changes).wait()
        files = {path.name: path.read_bytes() for path in self.job.out.iterdir() if path.is_file()}
        return Seen(self.ended.code, self.log, files)

    def compare(self, *words, start="warm", **changes):
        """Run a job without warm start, then one to learn from, then one more, and return what all three gave."""
        cold = self.see(*words, **changes, warm=False)
        assert (warm := self.see(*words, **changes)) == cold, (warm, cold)
        assert (warm := self.see(*words, **changes)) == cold, (warm, cold)
        assert self.ended.start == start, self.ended
        return cold
