"""A forked job gives the exit code, output and files that a new interpreter gives."""

import signal
import time

import pytest

from workers.runner.parent import MANY_JOBS

# By name: the script after `import heavy`, its exit code, and something that its output or its file must hold.
CASES = {
    "unclosed file": ("f = open(out, 'w'); f.write('kept')", 0, "kept"),
    "tee": (
        """
class Tee:
    file = open(out, 'w')
    def write(self, text): self.file.write(text); sys.__stdout__.write(text)
    def flush(self): self.file.flush()
sys.stdout = Tee(); print('teed')""",
        0,
        "teed",
    ),
    "atexit, thread and __del__": (
        """
import atexit, threading, time
class Last(heavy.Model):
    def __del__(self): print('del')
last = Last()
atexit.register(print, 'atexit')
threading.Thread(target=lambda: (time.sleep(0.05), print('thread'))).start()""",
        0,
        "thread\natexit\ndel\n",
    ),
    "__del__ of a global that the library keeps alive": (
        """
class Last:
    def __del__(self): print('del')
last = Last()
heavy.hook = lambda: last""",
        0,
        "del\n",
    ),
    **{
        f"native destructor of a global that {holder} keeps alive": (
            f"""
import sqlite3, statistics
print('open')
store = sqlite3.connect(out + '.db', isolation_level=None)  # closing it removes its -wal and -shm files
store.execute('pragma journal_mode=wal'); store.execute('create table t(x)')
{holder}.hook = lambda: store""",
            0,
            "open",
        )
        for holder in ("heavy", "statistics")
    },
    "native destructor of an object that only the standard library holds": (
        """
import sqlite3, statistics
def main():
    store = sqlite3.connect(out + '.db', isolation_level=None)
    store.execute('pragma journal_mode=wal'); store.execute('create table t(x)')
    statistics.mean = lambda data: store
main(); print('open')""",
        0,
        "open",
    ),
    "a last flush that imports": (
        """
import logging
class Tee:
    def flush(self): os.write(1, b'%d ' % __import__('logging').root.level)
logging.root.setLevel(7); sys.stdout = Tee()""",
        0,
        "7 7",
    ),
    "C streams and exit handlers": (
        """
import ctypes
c = ctypes.CDLL(None); c.fopen.restype = c.strdup.restype = ctypes.c_void_p
c.fputs(b'from C', ctypes.c_void_p(c.fopen(out.encode(), b'w')))
c.__cxa_atexit(c.puts, ctypes.c_void_p(c.strdup(b'C atexit')), None); sys.exit(5)""",
        5,
        "C atexit",
    ),
    "exception": ("def fit(): 1 / 0\nfit()", 1, "ZeroDivisionError"),
    "own excepthook": (
        "import traceback; sys.excepthook = lambda *e: print(len(traceback.extract_tb(e[2])), 'frame'); 1 / 0",
        1,
        "1 frame",
    ),
    "syntax error": ("def (", 1, "SyntaxError"),
    "exit with text": ("sys.exit('no data')", 1, "no data"),
    "interrupt": ("import signal, time; signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "KeyboardInterrupt"),
    "terminated": ("os.kill(os.getpid(), 15)", -signal.SIGTERM, ""),
    "killed": ("os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
    "signals, input and descriptors": (
        """
import signal
print([signal.getsignal(n) for n in range(1, 32)], signal.pthread_sigmask(0, []), signal.set_wakeup_fd(-1))
print(repr(sys.stdin.read()), sys.stdout.seekable(), sys.stdout.write_through, sorted(os.listdir('/proc/self/fd')))
print(os.getppid() == os.getsid(0), os.getpgrp() == os.getpid(), os.getcwd(), __import__('gc').isenabled())""",
        0,
        "['0', '1', '2', '3']",
    ),
    "environment": (
        "print(sorted((k, v) for k, v in os.environ.items() if k[5:] not in ('ATTEMPT', 'CONTEXT', 'RUNNER')))\n"
        "print(os.environ['LABQ_ATTEMPT'] == str(__import__('labq').context().attempt), type(os.environ))",
        0,
        "True",
    ),
    "spawn and fork": (
        """
import multiprocessing
def double(x): return 2 * x
if __name__ == '__main__':
    for method in ('spawn', 'fork'):
        with multiprocessing.get_context(method).Pool(1) as pool: print(pool.apply(double, [21]))
    print(sys.modules['__mp_main__'].double is double)""",
        0,
        "42\n42\nTrue",
    ),
}
ABOUT_MAIN = """
    import sys, heavy
    print(sys.argv, sys.orig_argv, sys.path, sys.flags, __debug__, vars(sys.modules["__main__"]) is globals())
    print([(name, value if isinstance(value, str) else type(value)) for name, value in sorted(globals().items())])
    raise ValueError(__spec__ and __spec__.name)
"""


@pytest.mark.parametrize("case", CASES)
def test_a_job_ends_the_same(twins, case):
    body, code, expected = CASES[case]
    twins.write("job.py", f"import os, sys, heavy\nout = os.environ['LABQ_OUT'] + '/file'\n{body}\n")
    if code < 0:  # a job that is killed leaves no note
        twins.write("job.py", "import sys, heavy\nif sys.argv[1:]: sys.exit()\n" + (twins.src / "job.py").read_text())
        twins.see("job.py", "learn")
    seen = twins.compare()
    assert seen.code == code
    assert expected in seen.log + seen.files.get("file", b"").decode()


@pytest.mark.parametrize(
    "words", [["./pkg/job.py", "a b", ""], ["link.py"], ["-m", "pkg.job", "-x"], ["-u", "-O", "pkg/job.py"]], ids=str
)
def test_main_argv_path_and_flags_are_the_same(twins, words):
    (twins.src / "link.py").symlink_to(twins.write("pkg/job.py", ABOUT_MAIN))
    assert "ValueError" in twins.compare(*words).log
    assert twins.ended.start_why == "preloaded heavy"


def test_a_file_left_open_on_a_preloaded_object_is_written(twins):
    twins.write("job.py", "import heavy; heavy.registry.append(open('left', 'w')); heavy.registry[0].write('kept')")
    twins.see()
    (twins.src / "left").unlink()
    twins.see()
    assert (twins.ended.start, (twins.src / "left").read_text()) == ("warm", "kept")


def test_a_function_gives_the_same(twins):
    twins.write("fit.py", "import heavy, sys\ndef fit(x): print(sys.argv, sys.path); return {'y': 2 * x}")
    twins.compare(function="fit.fit", params={"x": 4})
    assert (twins.ended.start_why, twins.returned["metrics"]) == ("preloaded heavy", {"y": 8})


def test_a_library_and_what_it_does_show_only_once_it_is_imported(twins):
    twins.install("other.py", "import sys, warnings; print('hello'); warnings.warn('old'); sys.path.append('/vendor')")
    script = """
        import importlib.util, os, sys, warnings
        warnings.filterwarnings("error", "known")
        def show(): print([n in sys.modules for n in ("heavy", "heavy.late", "helper")], os.getenv("HEAVY_CACHE"))
        print(importlib.util.find_spec("heavy").origin); show()
        import helper; show()
        import heavy; show()
        print(hasattr(heavy, "late"), type(heavy.__spec__.loader), heavy.helper is helper, warnings.filters)
        from heavy import late; show()
        warnings.warn("known to heavy"); print("/vendor" in sys.path)
        warnings.simplefilter("ignore")
        import other; print(sys.path[-1])
    """
    twins.write("job.py", script)
    assert twins.compare().log.endswith("False\nhello\n/vendor\n")
    assert twins.ended.start_why == "preloaded heavy, heavy.late, other"


def test_a_name_of_a_lazy_package_brings_its_module_along(twins):
    """As in transformers, where one module's import fills in the names that it takes from the package."""
    package = """
        import importlib, sys
        class Lazy(type(sys)):
            def __getattr__(self, name):
                if not name.istitle(): raise AttributeError(name)
                setattr(self, name, getattr(importlib.import_module(f"transformers.{name.lower()}"), name))
                return vars(self)[name]
        sys.modules[__name__].__class__ = Lazy
    """
    twins.install("transformers/__init__.py", package)
    twins.install("transformers/model.py", "class Model: pass")
    twins.install("transformers/trainer.py", "from . import Model\nclass Trainer: pass")
    script = """
        import sys, transformers
        def show(): print([name for name in vars(transformers) if name.istitle()], "transformers.model" in sys.modules)
        show()
        print(sys.modules[transformers.Model.__module__].__name__, "transformers.trainer" in sys.modules)
        transformers.Trainer; show()
    """
    twins.write("job.py", script)
    assert "transformers.model False" in twins.compare().log
    assert twins.ended.start_why == "preloaded transformers, transformers.model, transformers.trainer"
    # Nor may the names that another library asks for show in a job that does without it.
    twins.install("other.py", "from transformers import Trainer")
    twins.write(
        "one.py", "import sys, transformers\nif sys.argv[1:]: import other\nprint('Trainer' in vars(transformers))"
    )
    assert [twins.see("one.py", *words).log for words in (["other"], [])] == ["True\n", "False\n"]
    assert twins.ended.start_why == "preloaded transformers, other"


def test_a_lazy_packages_module_gets_what_the_job_has_patched(twins):
    twins.install("transformers/__init__.py", "")
    twins.install("transformers/model.py", "from heavy import Model")
    script = """
        import sys, heavy, transformers
        if sys.argv[1:]: heavy.Model = int
        import transformers.model
        print(transformers.model.Model.__name__)
    """
    twins.write("job.py", script)
    assert twins.compare().log == "Model\n"
    assert twins.see("job.py", "patch").log.splitlines()[1:] == ["int"]
    assert "the job has replaced heavy.Model, which transformers.model imports" in twins.ended.start_why


def test_a_library_may_put_a_proxy_among_the_modules(twins):
    twins.install("helper.py", "import sys; sys.modules['proxy'] = type('P', (), {'__module__': property(id)})()")
    twins.install("other.py", "")
    twins.write("job.py", "import heavy, other")
    assert twins.compare().code == 0


def test_a_lazy_packages_unsafe_module_is_left_to_the_job_but_not_the_libraries_that_it_imports(twins):
    twins.install("transformers/__init__.py", "")
    twins.install("transformers/model.py", "import heavy, os; print(os.environ.get('RANK'))")
    twins.install("transformers/trainer.py", "from . import model")
    twins.write("job.py", "import transformers.model, transformers.trainer")
    assert twins.compare(env={"RANK": "1"}).log == "1\n"
    preloaded, refused = twins.ended.start_why.split("; ")
    assert (preloaded, refused.partition(":")[0]) == ("preloaded transformers, heavy", "not transformers.model")


def test_variables_that_a_script_sets_before_an_import_take_effect(twins):
    script = """
        import os
        os.environ.update(HEAVY_MODE="fast", OMP_NUM_THREADS="7")
        import heavy
        os.environ["LATE_LEVEL"] = "3"
        import heavy.late
        print(heavy.MODE, heavy.THREADS, heavy.late.LEVEL)
    """
    twins.write("job.py", script)
    assert twins.compare().log == "fast b'7' 3\n"


def test_a_temporary_folder_of_the_jobs_own_is_used(twins):
    twins.write("job.py", "import os; os.environ['TMPDIR'] = os.environ['LABQ_OUT']; import heavy; print(heavy.TEMP)")
    assert twins.compare().log == f"{twins.job.out}\n"
    assert "not heavy: it reads TMPDIR" in twins.ended.start_why


def test_jobs_share_no_state(twins):
    script = """
        import heavy, logging, multiprocessing, random
        heavy.registry.append(1)
        print(len(heavy.registry), logging._startTime, random.random(), multiprocessing.current_process().authkey.hex())
    """
    twins.write("job.py", script)
    _, first, second = (twins.see().log.split() for _ in range(3))
    assert twins.ended.start == "warm"
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False, False]


def test_jobs_see_the_same_memory_after_their_parent_has_moved_it_to_huge_pages(twins):
    twins.install("other.py", "table = bytearray(range(256)) * 32768")
    twins.write("job.py", "import other, zlib; print(zlib.crc32(other.table)); other.table[::4096] = b'x' * 2048")
    cold = twins.compare()
    assert cold.code == 0
    assert [(twins.see(), twins.ended.start) for _ in range(MANY_JOBS + 1)] == [(cold, "warm")] * (MANY_JOBS + 1)


def test_jobs_of_one_parent_share_a_hash_seed_and_a_given_one_is_kept(twins):
    twins.write("job.py", "import heavy; print(hash('a'))")
    _, first, second = (twins.see() for _ in range(3))
    assert first == second
    assert twins.compare(env={"PYTHONHASHSEED": "1"}) != twins.compare(env={"PYTHONHASHSEED": "2"})


@pytest.mark.parametrize(("file", "setup"), [("statistics.py", ""), ("plugin.py", ""), ("lib/queue.py", "lib")])
def test_a_projects_module_wins_over_a_preloaded_one(twins, file, setup):
    twins.write(file, "print('mine')")
    twins.write("job.py", f"import sys; sys.path.insert(0, {setup!r}); import heavy")
    assert twins.compare(start="cold").log == "mine\n"
    assert file.removeprefix("lib/") in twins.ended.start_why


def test_a_parents_own_imports_hide_no_module_of_the_project(twins):
    for name in ("select", "ctypes", "struct"):
        twins.write(f"{name}.py", "print('mine')")
    twins.write("job.py", "import ctypes, struct")
    assert twins.compare().log == "mine\nmine\n"


@pytest.mark.parametrize(
    ("library", "why"),
    [
        ("import os; print(os.environ.get('RANK'))", "it reads RANK on import"),
        ("import os; print(os.environ['LABQ_OUT'])", "importing it by itself raised KeyError"),
        ("import _thread, time; _thread.start_new_thread(time.sleep, (600,))", "it starts a thread"),
        ("held = open(__file__)", "other.py open"),
        ("import random; random.random()", "it seeds or draws random numbers"),
        ("import mine", "mine is not an installed package"),
    ],
    ids=lambda value: "" if value.startswith(("import ", "held")) else value,
)
def test_a_library_that_is_unsafe_to_fork_is_left_to_the_job(twins, library, why):
    twins.install("other.py", library)
    twins.write("mine.py", "", twins.root / "editable")
    twins.write("job.py", "import random, heavy, other")
    assert twins.compare(env={"RANK": "1", "PYTHONPATH": f"{twins.site}:{twins.root}/editable"}).code == 0
    assert twins.ended.start_why.startswith("preloaded heavy; not other: ")
    assert why in twins.ended.start_why


def test_a_job_runs_though_a_library_forgets_the_wakeup_pipe_at_each_fork(twins):
    """As asyncio does from Python 3.12 on, and torch imports that."""
    twins.install("other.py", "import os, signal; os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))")
    twins.write("job.py", "import os, other; print(sorted(os.listdir('/proc/self/fd')))")
    assert twins.compare().log == "['0', '1', '2', '3']\n"
    assert twins.ended.start_why == "preloaded other"


def test_a_fork_that_cannot_be_made_into_a_job_is_no_success(twins):
    twins.install(
        "other.py", "import os; os.register_at_fork(after_in_child=lambda: setattr(os, 'devnull', '/no/null'))"
    )
    twins.write("job.py", "import other")
    twins.see()
    seen = twins.see()
    assert (twins.ended.start, seen.code) == ("warm", 127)
    assert "/no/null" in seen.log


def test_an_environments_own_sitecustomize_runs_for_every_job(twins):
    twins.install("sitecustomize.py", "import os; JOB = os.environ.get('LABQ_OUT')")
    twins.write("job.py", "import sitecustomize; print(sitecustomize.JOB)")
    assert twins.compare(start="cold").log == f"{twins.job.out}\n"


def test_a_missing_script_fails_the_same(twins):
    twins.write("job.py", "")
    twins.see()
    (twins.src / "job.py").unlink()
    assert twins.compare(start="cold").code == 2


def test_a_forked_rank_shows_its_stack_at_its_timeout(twins):
    twins.write("job.py", "import sys, time, heavy\ndef stuck_here(): time.sleep(int(sys.argv[1]))\nstuck_here()")
    for _ in range(2):
        twins.see("job.py", "0")
    runner = twins.begin("job.py", "600", env={"LABQ_STACKS_AT": str(time.time() + 1.5)})
    twins.wait_for("in stuck_here")
    runner.stop()
    assert runner.wait().start == "warm"
