"""`labq debug`, on a real terminal."""

import json
import os
import shlex
from contextlib import closing

import pytest

from tests.terminal import Terminal

TRAIN = """
    import os, pathlib, sys
    import helper, labq

    out, made = map(pathlib.Path, sys.argv[1:3])
    print("sees", helper.CODE, os.environ["FLAVOUR"], (made / "a.txt").read_text(), open("left.txt").read(),
          open("data/d.bin").read(), len(os.environ["MY_TOKEN"]), sorted(os.listdir(out)))
    labq.log(loss=1)
    for path in (out / "x", "new.txt", "helper.py", "alias.py", "left.txt", "cache/c", made / "a.txt"):
        if "VANDAL" in os.environ or path == out / "x":
            open(path, "w").write("spoilt")
    if "VANDAL" in os.environ:
        breakpoint()
    sys.excepthook = lambda *error: print("a library's own hook")
    answer = 6 * 7
    raise ValueError("boom")
"""


def contents(folder):
    """Of all in it, with times, and with links not followed."""
    paths = [folder, *(folder / top / name for top, *names in os.walk(folder) for name in (*names[0], *names[1]))]
    return {
        path: (path.lstat().st_mtime_ns, os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes())
        for path in paths
    }


@pytest.fixture
def terminal(lab, tmp_path):
    (tmp_path / "tmp").mkdir()
    lab.env |= {"TMPDIR": str(tmp_path / "tmp"), "KEY": "hunter2"}
    with closing(Terminal(lab)) as terminal:
        yield terminal


def submit_stages(lab, **keys):
    lab.write("train.py", TRAIN)
    lab.write("helper.py", "CODE = 'old'")
    lab.write("data/d.bin", "linked")
    lab.write(".gitignore", "data/\nruns/\n")
    (lab.dir / "alias.py").symlink_to("helper.py")
    stages = {
        "make": {"command": "sh -c 'printf upstream > {out}/a.txt; printf left > left.txt; mkdir -p cache'"},
        "train": {"command": "python train.py {out} {make.out}", "after": "make"},
    }
    env = {"FLAVOUR": "lr{lr}", "MY_TOKEN": "${KEY}"}
    lab.labq("grid", lab.config(stages=stages, grid={"lr": [3]}, env=env, shared=["cache/"], **keys), code=1)
    lab.wait_closed()
    return lab.run_dir()


@pytest.mark.parametrize("workdir", ["own", pytest.param("shared", marks=pytest.mark.heavy)])
def test_a_job_stops_at_its_breakpoint_lands_in_pdb_and_leaves_the_run_unchanged(lab, terminal, workdir):
    run = submit_stages(lab, workdir=workdir)
    before = contents(run)
    lab.write("helper.py", "CODE = 'edited'")
    terminal.type("VANDAL=1 labq debug 0 train")
    terminal.expect("without your edits to helper.py")
    terminal.expect(r"sees old lr3 upstream left linked 7 \[\]")
    terminal.expect(r"\(Pdb\) ")
    terminal.type("c")
    terminal.expect(r"(?s)a library's own hook.*raise ValueError.*\(Pdb\) ")
    terminal.type("p answer")
    terminal.expect("42")
    terminal.type("q")
    assert terminal.exit_code() == 1
    assert terminal.shown.count("a library's own hook\r") == 1
    assert contents(run) == before
    assert not os.listdir(lab.env["TMPDIR"])

    shown = lab.labq("logs", "0", "train", "--command").stdout
    (record,) = run.glob("jobs/*train*/attempts/1/command.json")
    command = json.loads(record.read_text())
    assert shlex.split(shown) == ["cd", command["cwd"], "&&", "FLAVOUR=lr3", *command["argv"]]
    assert command["argv"][1:3] == ["train.py", str(record.parents[2] / "out")]
    assert "hunter2" not in record.read_text()


@pytest.mark.heavy
@pytest.mark.parametrize("workdir", ["own", "shared"])
def test_it_takes_the_present_code_the_jobs_own_files_or_another_command_when_asked(lab, terminal, workdir):
    run = submit_stages(lab, workdir=workdir)
    before = contents(run)
    lab.write("helper.py", "CODE = 'edited'")
    done = lab.labq("debug", "0", "train", "--present", "--continue", code=1, VANDAL=1)
    assert "sees edited lr3 upstream left linked 7 ['x']" in done.stdout
    done = lab.labq("debug", "0", "train", "--keep", "--", "sh", "-c", "echo {lr} {other} > {out}/y; exit 7", code=7)
    (kept,) = lab.root.glob("tmp/labq-debug-*/*/jobs/*/out/y")
    assert kept.read_text() == "3 {other}\n" and str(kept.parents[4]) in done.stderr
    assert contents(run) == before


@pytest.mark.heavy
def test_after_a_new_snapshot_each_job_gets_the_source_that_it_ran(lab):
    lab.write("job.py", "print('first')")
    lab.labq("grid", lab.config(command="python job.py {seed}", seeds=[1]))
    lab.write("job.py", "print('second')")
    lab.labq("resume", "0", "--resnapshot", "--set", "seeds=[1, 2]")
    assert [lab.labq("debug", "0", f"seed-{seed}").stdout for seed in (1, 2)] == ["first\n", "second\n"]
    assert "Name one of the run's 2 jobs" in lab.labq("debug", "0", "--", "true", code=2).stderr
    (old,) = lab.run_dir().glob("src-*")
    old.rename(lab.root / "gone")
    assert "Use --present" in lab.labq("debug", "0", "seed-1", code=2).stderr


MODEL = """
    import os

    def fit(**_):
        answer = f"{6 * 7} of {os.environ.get('WORLD_SIZE', 1)}"
        raise ValueError("boom")

    if __name__ == "__main__":
        fit()
"""
TRAINER = """
    import labq, model

    class Net(labq.Trainer):
        def __init__(self, **_):
            model.fit()
"""
HYDRA = "import hydra, model; hydra.main(version_base=None)(lambda _: model.fit())()"
KINDS = {
    "module": {"command": "python -m model"},
    "shell": {"command": "sh -c 'true && python model.py; exit $?'"},
    "function": {"function": "model.fit"},
    "group": {"function": "model.fit", "ddp": {"ranks": 2}},
    "trainer": {"trainer": "net.Net"},
    "torchrun": {"command": "python -m torch.distributed.run --master-addr 127.0.0.1 --master-port 0 model.py"},
    "hydra": {"command": "python app.py"},
}


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_job_lands_in_pdb(lab, terminal, kind):
    lab.write("model.py", MODEL)
    lab.write("net.py", TRAINER)
    lab.write("app.py", HYDRA)
    lab.labq("train" if kind in ("group", "trainer") else "grid", lab.config(**KINDS[kind]), code=1)
    terminal.type("labq debug 0")
    terminal.expect(r"(?s)ValueError: boom.*\(Pdb\) ")
    terminal.type("p answer")
    terminal.expect("42 of 1")
    terminal.type("q")
    assert terminal.exit_code() == 1


@pytest.mark.heavy
def test_with_no_terminal_it_waits_for_no_input(lab):
    lab.write("job.py", "import sys; breakpoint(); print(repr(sys.stdin.read())); 1 / 0")
    lab.labq("run", "--", "python", "job.py", code=1)
    os.mkfifo(lab.root / "silent")
    done = lab.run("sh", "-c", "labq debug 0 <>../silent 2>&1", code=1, timeout=40)
    assert "''\n" in done.stdout and "ZeroDivisionError" in done.stdout and "(Pdb)" not in done.stdout


@pytest.mark.heavy
def test_a_chunk_is_recorded_into_a_scratch_dataset(lab):
    lab.write("scene.py", "def frames(seed, count):\n    print('drawing', seed)\n    yield from [{'n': 1}] * count")
    lab.labq("record", lab.config(function="scene.frames", ds_dir="ds", n_chunks=1, n_frames_per_chunk=2))
    lab.wait_closed()
    before = contents(lab.dir)
    assert "drawing 0" in lab.labq("debug", "0").stdout
    assert contents(lab.dir) == before


@pytest.mark.heavy
def test_an_input_too_large_to_copy_is_readable_and_said_to_be_unprotected(lab):
    stages = {
        "make": {"command": "truncate -s 2G {out}/big"},
        "use": {"command": "stat -c %s {make.out}/big", "after": "make"},
    }
    lab.labq("grid", lab.config(stages=stages))
    done = lab.labq("debug", "0", "use")
    assert done.stdout == f"{2 << 30}\n" and "out is too large to copy, so it is not protected" in done.stderr
    assert len(list(lab.run_dir().glob("jobs/*/out/big"))) == 1
