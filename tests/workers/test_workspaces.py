"""What every workspace promises. A new kind gets an entry in KINDS, and must pass all of this."""

import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from broker.hosts import Booking
from broker.records import RunEntry
from labq.model import codec
from labq.model.attempt import AttemptSpec, Command, Prepared, Scratch, Verdict
from labq.model.outcome import Outcome
from labq.model.spec import Job, Metric, Plan, Policy, Stage, Template
from labq.model.states import State
from labq.model.values import Value
from results.rundir import RunDir, RunInfo
from workers.attempt import Attempt
from workers.workspaces import (
    OwnWorkspace,
    RemoteWorkspace,
    ScratchWorkspace,
    SharedWorkspace,
    Superseded,
    workspace_for,
)

# Each with what a plan says to get it.
KINDS = {
    "shared": (SharedWorkspace, {}),
    "own": (OwnWorkspace, {"own_workdir": True}),
    "scratch": (ScratchWorkspace, {"own_workdir": True}),
    "remote-shared": (RemoteWorkspace, {}),
    "remote-own": (RemoteWorkspace, {"own_workdir": True}),
}

JOB = Job("lr-3", "id", point={"lr": Value.of(3)})
SCRIPT = """
import pathlib, sys
config, out = map(pathlib.Path, sys.argv[1:])
print("from the frozen copy")
(out / "score.txt").write_text("score " + config.read_text().split()[1])
"""


@dataclass(frozen=True)
class Debugged(RunEntry):
    @property
    def origin(self):
        return replace(super().origin, scratch=Scratch(str(self.dir.parents[2]), str(RunDir(self.dir).src)))


def job_dir(entry):
    """In the run directory, or in the scratch folder that stands in for it."""
    return RunDir(entry.dir.parents[2] / entry.dir.name if isinstance(entry, Debugged) else entry.dir).job(JOB.name)


@pytest.fixture(params=KINDS)
def entry(request, tmp_path):
    """A submitted run, whose project has been edited since."""
    project, (kind, keys) = tmp_path / "project", KINDS[request.param]
    run = RunDir.create(project / "runs", "p")
    run.src.mkdir()
    (run.src / "job.py").write_text(SCRIPT)
    (project / "job.py").write_text("raise SystemExit('edited')")
    run.write_info(RunInfo("r", "ada", source=str(project)))
    stage = Stage(
        command=["python", "job.py", "{config}", "{out}"],
        template=Template(".yaml", ["lr: ", "lr", "\n"]),
        metrics=[Metric("score", text="score {}", file="score.txt")],
    )
    plan = Plan("p", str(project), sys.executable, {"main": stage}, policy=Policy(warm=False), **keys)
    entry = (Debugged if kind is ScratchWorkspace else RunEntry)("r", "ada", run.path, plan)
    if kind is RemoteWorkspace:
        request.getfixturevalue("hosts").add("box")
        request.getfixturevalue("hosts").enter(entry, JOB)
    assert type(workspace_for(entry.origin)) is kind
    return entry


def is_remote(entry):
    return isinstance(workspace_for(entry.origin), RemoteWorkspace)


def run_attempt(spec):
    attempt = Attempt(spec, "worker", lease_s=600)
    return attempt.conclude(Outcome(State.RUNNING, spec.number), attempt.lead(Booking(), None))


def test_a_spec_alone_gives_a_result_and_leaves_its_files_in_the_run_directory(entry):
    result = run_attempt(codec.loads(AttemptSpec, codec.dumps(entry.attempt(JOB, 1))))
    assert (result.verdict, result.outcome.metrics) == (Verdict.SUCCEEDED, {"score": 3})
    folder = job_dir(entry)
    assert folder.stored_outcome() == result.outcome
    assert (folder.log.read_text(), (folder.out / "score.txt").read_text()) == ("from the frozen copy\n", "score 3")


def test_an_attempt_records_its_exact_command(entry):
    run_attempt(entry.attempt(JOB, 1))
    folder = job_dir(entry)
    command = codec.loads(Command, folder.attempt(1).command.read_text())
    if is_remote(entry):
        folder = workspace_for(entry.origin).locate(entry.attempt(JOB, 1), Prepared()).job
    assert command.argv == [sys.executable, "job.py", str(folder.config(".yaml")), str(folder.out)]
    assert Path(command.cwd).parent == folder.path.parents[1]


def test_a_later_attempt_finds_out_as_it_was_left_and_is_not_credited_with_it(entry):
    run_attempt(entry.attempt(JOB, 1))
    spec = entry.attempt(JOB, 2)
    stage = replace(spec.work.stage, command=["cat", "{out}/score.txt"])
    result = run_attempt(replace(spec, work=replace(spec.work, stage=stage)))
    assert (result.verdict, result.outcome.exit_code, result.outcome.metrics) == (Verdict.FAILED, 0, {})
    assert job_dir(entry).log.read_text() == "score 3"


def test_preparing_makes_all_that_is_located_and_locating_touches_nothing(entry, tmp_path):
    workspace, spec = workspace_for(entry.origin), entry.attempt(JOB, 1)
    prepared = workspace.prepare(spec)
    before, paths = set(tmp_path.rglob("*")), workspace_for(entry.origin).locate(spec, prepared)  # as another host
    assert set(tmp_path.rglob("*")) == before
    assert (paths.cwd / "job.py").read_text() == SCRIPT and Path(paths.places.config).read_text() == "lr: 3\n"
    assert Path(paths.places.out).is_dir() and paths.attempt.log.exists()


@pytest.mark.parametrize("number", [1, 2])
def test_an_attempt_does_not_begin_twice_or_behind_a_later_one(entry, number):
    workspace_for(entry.origin).prepare(entry.attempt(JOB, 2))
    with pytest.raises(Superseded):
        workspace_for(entry.origin).prepare(entry.attempt(JOB, number))


def test_collecting_again_replaces_the_outcome(entry):
    workspace, spec = workspace_for(entry.origin), entry.attempt(JOB, 1)
    workspace.prepare(spec)
    for state in (State.FAILED, State.SUCCEEDED):
        workspace.collect(spec, Outcome(state, 1))
        assert job_dir(entry).stored_outcome().state is state


def test_a_deleted_run_stays_deleted(entry):
    workspace, spec = workspace_for(entry.origin), entry.attempt(JOB, 1)
    assert workspace.refusal("box") is None
    shutil.rmtree(entry.dir)
    with pytest.raises(OSError):
        workspace.prepare(spec)
    workspace.collect(spec, Outcome(State.FAILED, 1))
    assert not entry.dir.exists()


def test_a_host_says_what_it_lacks_and_takes_no_other_run_for_this_one(entry):
    assert workspace_for(entry.origin).refusal("box") is None
    if not is_remote(entry):  # which brings its own
        lacking = replace(entry.origin, python="/absent/python")
        assert "box has no /absent/python" in workspace_for(lacking).refusal("box")
    assert "box" in workspace_for(replace(entry.origin, run_id="another")).refusal("box")


def test_a_lost_attempt_does_not_bring_back_the_source_that_was_frozen_before(entry, request):
    workspace, spec, run = workspace_for(entry.origin), entry.attempt(JOB, 1), RunDir(entry.dir)
    (workspace.locate(spec, workspace.prepare(spec)).cwd / "saved").touch()
    (run.src / "job.py").write_text("import os; print('mended', *sorted(os.listdir()))")
    (run.src / "new.py").touch()
    resumed = replace(entry, generation="resumed")
    if is_remote(entry):
        request.getfixturevalue("hosts").enter(resumed, JOB)
    run_attempt(resumed.attempt(JOB, 2))
    saved = "" if is_remote(entry) else " saved"  # a resume begins from what had come home
    assert job_dir(entry).log.read_text() == f"mended job.py new.py{saved}\n"
