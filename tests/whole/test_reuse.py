"""A run with --reuse gives what one without gives (see docs/howto/reuse.md)."""

import json
import os
import random
import shutil
import sys

import pytest

from results.analysis.merging import is_same_work
from results.code import differences
from results.rundir import RunDir
from tests.whole.test_same_code import codes

heavy = pytest.mark.heavy

TRAIN = """
    import ctypes, os, subprocess, sys, zlib
    import helper, outside
    def native(path):
        libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(99)
        libc.read(libc.open(path, 0), text, 99)
        return text.value
    method, out, table = sys.argv[1:4]
    seen = [sys.argv[1], sys.argv[4:], helper.X, outside.X, open(table).read(), native(b"native" + b".bin")]
    seen += [os.environ.get(name) for name in ("SEED", "AUG")]
    seen += [open(f"big/{name}").read() for name in sorted(os.listdir("big"))]
    if method == "b":  # a name that is spelt out would count for every job
        seen += [subprocess.check_output([sys.executable, "child" + ".py"]), open("prompt" + ".md").read()]
    score = zlib.crc32(repr(seen).encode())
    open(out + "/model", "w").write(str(score))
    print("score:", score, "other:", score % 1000)
"""
TEST = "import sys; print('score:', int(open(sys.argv[1] + '/model').read()) // 2 + {})"


class Project:
    """Each edit returns the jobs that it spoils, by method and stage."""

    EVERY = frozenset({"a train", "a test", "b train", "b test"})

    def __init__(self, lab):
        self.lab, self.shell, self.n = lab, {}, 0
        self.keys = {
            "grid": {"method": ["a", "b"]},
            "params": {"lr": 0},
            "env": {"AUG": "0", "PYTHONDONTWRITEBYTECODE": ""},
        }
        self.keys["env"]["PYTHONPATH"] = str(lab.root / "lib")
        self.extra, self.pattern = "", "score: {}"
        lab.write("train.py", TRAIN), lab.write(".gitignore", "big/\n*.png")
        for edit in (*self.HARMLESS, *self.HARMFUL):
            edit(self)

    def _writing(name, text="{}", spoils=EVERY):
        def edit(self):
            self.n += 1
            self.lab.write(name, text.format(self.n + 100))
            return spoils

        edit.__name__ = name
        return edit

    def terminal(self):
        self.shell |= dict.fromkeys(("SSH_TTY", "TERM", "OLDPWD"), str(random.random()))

    def order(self):
        self.keys["grid"]["method"].reverse()
        self.keys["retries"] = 1 - self.keys.get("retries", 0)

    def metric(self):
        self.pattern = "other: {}" if "score" in self.pattern else "score: {}"

    def seed(self):
        self.shell["SEED"] = random.random()
        return None if "LABQ_BROKER" in self.lab.env else self.EVERY  # a shared cluster's jobs do not inherit it

    def env(self):
        self.keys["env"]["AUG"] += "1"
        return self.EVERY

    def param(self):
        self.keys["params"]["lr"] += 1
        return self.EVERY

    def command(self):
        self.extra += " x"
        return self.EVERY

    def data_with_its_size_and_time_kept(self):
        before = (path := self.lab.dir / "big/one").stat()
        path.write_text(path.read_text()[::-1].replace("1", "x").replace("0", "y"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return self.EVERY

    def more_data(self):
        self.n += 1
        self.lab.write(f"big/{self.n}", "")
        return self.EVERY

    def outputs(self):
        for path in self.lab.dir.glob("runs/*/jobs/*method-a*/out/model"):
            path.unlink()
        return {"a train", "a test"}

    HARMLESS = (
        *(_writing("README.md", spoils=None), _writing("plot.py", spoils=None), _writing("plot.png", spoils=None)),
        *(terminal, order, metric),
    )
    HARMFUL = (
        *(_writing("helper.py", "X = {}"), _writing("../lib/outside.py", "X = {0}; Y = 'y' * {0}")),
        *(_writing("native.bin"), _writing("big/one"), _writing("../table.txt")),
        *(_writing("child.py", "print({})", {"b train", "b test"}), _writing("prompt.md", "{}", {"b train", "b test"})),
        _writing("test.py", TEST, {"a test", "b test"}),
        *(seed, env, param, command, data_with_its_size_and_time_kept, more_data, outputs),
    )

    def run(self, *options):
        train = f"python train.py {{method}} {{out}} {self.lab.root}/table.txt {{lr}}{self.extra}"
        stages = {
            "train": {"command": train, "metrics": {"fit": self.pattern}},
            "test": {"command": "python test.py {train.out}", "after": "train", "metrics": {"score": "score: {}"}},
        }
        self.lab.labq("grid", self.lab.config(stages=stages, **self.keys), *options, **self.shell)

    def results(self, run):
        rows = {f"{row['method']} {row['stage']}": row for row in self.lab.results(run)}
        files = {str(path.relative_to(run)): path.read_text() for path in run.glob("jobs/*/out/*")}
        facts = ("attempts", "host", "gpus", "seconds", "source", "reused_from")
        numbers = {job: {key: it for key, it in row.items() if key not in facts} for job, row in rows.items()}
        return (numbers, files), {job for job, row in rows.items() if not row["reused_from"]}


@pytest.mark.parametrize(
    "cluster, seed, rounds", [("lab", 0, 2), pytest.param("local", 1, len(Project.HARMFUL) + 2, marks=heavy)]
)
def test_after_random_edits_a_run_with_reuse_equals_one_without(request, cluster, seed, rounds):
    lab = request.getfixturevalue(cluster)
    project, chance = Project(lab), random.Random(seed)
    project.run()
    harmful = [None, *chance.sample([None, *Project.HARMFUL], len(Project.HARMFUL) + 1)]
    for number, edit in enumerate(harmful[:rounds]):
        edits = [*chance.sample(Project.HARMLESS, 4), *filter(None, [edit])]
        spoilt = {job for each in edits for job in each(project) or ()}
        project.run("--reuse")
        project.run("--set", f"output={lab.root / 'fresh'}")
        reusing, ran = project.results(lab.run_dir())
        names = [each.__name__ for each in edits]
        assert reusing == project.results(lab.root / "fresh" / f"{number:05d}-sweep")[0], names
        assert ran == spoilt, names


JOB = """
    import os, sys
    out = os.environ["LABQ_OUT"]
    open(out + "/model", "w").write("weights")
    os.symlink(out + "/model", out + "/latest")
    print("acc: 1", "acc: 2", sep="\\n")
"""


def reasons(lab, *options, **env):
    listed = lab.labq("grid", "sweep.yaml", "--reuse", "--dry-run", "--json", *options, **env).stdout
    return [job["not_reused"] for job in json.loads(listed)]


@heavy
def test_a_reused_job_is_whole_and_needs_nothing_of_the_earlier_run(lab):
    lab.write("job.py", JOB)
    lab.config(command="python job.py", metrics={"acc": "acc: {}"}, env={"MY_TOKEN": "hunter2"})
    lab.labq("grid", "sweep.yaml")
    lab.write("README.md", "new")
    lab.labq("grid", "sweep.yaml", "--reuse")
    assert not any(b"hunter2" in path.read_bytes() for path in lab.run_dir().glob(".labq/**/*.json*"))
    next(lab.run_dir(0).glob("jobs/*/out/model")).write_text("damaged")
    shutil.rmtree(lab.run_dir(0))
    (row,) = lab.results()
    job = lab.run_dir() / "jobs" / row["job"]
    assert (row["acc"], row["reused_from"]) == ("2.0", f"00000-sweep/{row['job']}")
    assert (job / "out/latest").read_text() == "weights" and "acc: 1" in (job / "log.txt").read_text()
    assert (job / "attempts/1/.series").exists()
    assert "With --reuse, 1 of 1 job could be taken from 00001-sweep." in lab.labq("grid", "sweep.yaml").stderr
    assert lab.results()[0]["reused_from"] == ""
    assert differences([*codes(lab.run_dir(0)).values(), *codes(lab.run_dir(1)).values()]) == []


@heavy
def test_a_dry_run_says_why_a_job_is_not_reused(local):
    lab = local
    lab.write("job.py", JOB)
    lab.labq("grid", lab.config(command="python job.py {seed}", seeds=[1]))
    assert reasons(lab) == []
    assert reasons(lab, "--set", "seeds=[1, 2]") == ["no earlier run has a job with these parameters"]
    assert reasons(lab, SEED=3) == ["the variable SEED changed (compared with 00000-sweep)"]
    assert "number of ranks" in reasons(lab, "--set", "ddp=2")[0]
    assert "snapshot: false" in reasons(lab, "--set", "snapshot=false")[0]
    assert "another LABQ_HOME" in reasons(lab, LABQ_HOME=lab.root / "other")[0]
    assert "metric is missing" in reasons(lab, "--set", "metrics={f1: 'f1: {}'}")[0]
    (next(lab.run_dir().glob("jobs/*")) / ".cleaned").touch()
    assert "removed or changed" in reasons(lab)[0]
    lab.write("job.py", JOB + "# edited")
    assert reasons(lab)[0].startswith("job.py changed")
    assert len(list(lab.dir.glob("runs/0*"))) == 1


@heavy
def test_a_package_that_is_upgraded_or_editable_and_edited_spoils_reuse(lab):
    lab.run(sys.executable, "-m", "venv", "--without-pip", lab.root / "env")
    site = next(lab.root.glob("env/lib/*/site-packages"))
    (site / "tool-1.0.dist-info").mkdir()
    (site / "mine.pth").write_text(str(lab.write("../mine/mine.py", "").parent.resolve()))
    lab.labq("grid", lab.config(command="python -c 'import mine'", python=str(lab.root / "env/bin/python")))
    assert reasons(lab) == []
    lab.write("../mine/mine.py", "# edited")
    assert "mine.py changed" in reasons(lab)[0]
    (site / "tool-1.0.dist-info").rename(site / "tool-1.1.dist-info")
    assert "the package tool changed" in reasons(lab)[0]


@heavy
def test_what_a_job_wrote_into_its_working_directory_comes_along_or_it_runs_again(lab):
    train = {"command": "python -c \"open('model', 'w').write('7')\""}
    lab.labq("grid", lab.config(stages={"train": train}))
    assert "jobs wrote model" in reasons(lab)[0]
    lab.labq("grid", "sweep.yaml", "--set", "workdir=own")
    test = {"command": "cat model", "after": "train", "metrics": {"n": {"regex": r"(\d)"}}}
    lab.labq("grid", lab.config(stages={"train": train, "test": test}, workdir="own", reuse=True))
    assert [bool(row["reused_from"]) for row in lab.results()] == [True, False]
    assert "7.0" in lab.results()[1].values()


@heavy
def test_each_job_counts_with_the_env_that_it_ran_with_and_a_resume_reuses_too(lab):
    lab.write("job.py", "import os, sys; print('n:', os.environ['N']); exit(sys.argv[1] > os.environ['N'])")
    lab.config(command="python job.py {seed}", seeds=[1, 2], env={"N": "1"}, metrics={"n": "n: {}"})
    lab.labq("grid", "sweep.yaml", code=1)
    lab.labq("grid", "sweep.yaml", code=1)
    lab.labq("resume", "0", "--set", "env.N=2")
    assert len(reasons(lab, "--set", "env.N=2")) == len(reasons(lab)) == 1
    assert "Would reuse 1 of 1" in lab.labq("resume", "1", "--set", "env.N=2", "--reuse", "--dry-run").stderr
    lab.labq("resume", "1", "--set", "env.N=2", "--reuse")
    assert [(row["n"], row["reused_from"][:5]) for row in lab.results()] == [("1.0", ""), ("2.0", "00000")]
    assert "n: 2" in lab.labq("logs", "1", lab.results()[1]["job"]).stdout


@heavy
def test_runs_whose_env_differs_are_not_counted_as_one(lab):
    for value in ("0", "1", "1"):
        lab.labq("grid", lab.config(command="echo n: 1", metrics={"n": "n: {}"}, env={"USE_AUG": value}))
    plans = [RunDir(lab.run_dir(number)).read_plan()[0] for number in range(3)]
    assert (is_same_work(*plans[:2]), is_same_work(*plans[1:])) == (False, True)
