"""Finding and copying 1,000 reusable jobs, and what a submit without --reuse pays for reuse."""

import os
import shutil
import time
from dataclasses import replace

from benchmarks.harness import Project, met, print_machine
from labq.model.paths import write_outcome
from producers.planning.kinds import plan_config
from producers.submitting.reuse.data import Changes
from producers.submitting.reuse.steps import Reuse
from producers.submitting.start import check_source
from results.rundir import RunDir

JOBS, RUNS, FILES, MANY_JOBS = 1000, 1000, 100_000, 1_000_000
KEYS = {"command": "python empty.py --seed {seed} --out {out}/model"}


def timed(step):
    """In processor time, with that of the interpreter that is asked for its packages."""
    began = sum(os.times()[:4])
    return step(), sum(os.times()[:4]) - began


def ignore(_):
    pass


def planned(project, jobs, **keys):
    return plan_config({**KEYS, "output": str(project.root / "runs"), "seeds": list(range(jobs)), **keys})


def multiply(run, submission):
    """One job has really run. The others are its copies, under their own names."""
    first = run.job(run.read_plan()[1][0].name)
    outcome = first.stored_outcome()
    for job in submission.jobs:
        if not (folder := run.job(job.name)).path.exists():
            shutil.copytree(first.path, folder.path, symlinks=True)
            write_outcome(folder.result, job.name, replace(outcome, ran_as=job.id))
    run.write_plan(submission.plan, submission.jobs)


def without_flag(what, submission):
    snapshot, said = check_source(submission, ignore), []
    reuse, recording_s = timed(lambda: Reuse(submission, snapshot, None, is_dry=True))
    _, offering_s = timed(lambda: reuse.offer(said.append))
    print(f"Without --reuse, {what}: {recording_s:.2f} s to record, {offering_s:.2f} s to look.", *said)


def main():
    print_machine()
    with Project() as project:
        for number in range(FILES):
            (folder := project.dir / "data" / str(number % 100)).mkdir(parents=True, exist_ok=True)
            (folder / str(number)).touch()
        project.stand()
        os.environ.clear(), os.environ.update(project.env), os.chdir(project.dir)
        project.grid(**KEYS, seeds=[0])
        submission, earlier = planned(project, JOBS), RunDir(project.last_run())
        multiply(earlier, submission)
        (project.dir / "README.md").write_text("An edit that spoils nothing")
        snapshot = check_source(submission, ignore)
        found, seconds = timed(lambda: Reuse(submission, snapshot, None, is_dry=True).find(submission.jobs, {}))
        assert len(found.matches) == JOBS, set(found.reasons.values())
        _, walk_s = timed(lambda: Changes().since(str(project.dir / "data"), time.time_ns()))
        print(f"{JOBS:,} reusable jobs found in {seconds:.2f} s of processor time: {met(seconds < 2)}")
        print(f"That includes a look at {FILES:,} linked files, which by itself takes {walk_s:.2f} s")
        whole = project.grid("--reuse", **KEYS, seeds=list(range(JOBS)))
        assert all(row["reused_from"] for row in project.results())
        print(f"The whole run, with its copies and tables, takes {whole.seconds:.1f} s on the clock")
        without_flag(f"{JOBS:,} jobs", submission)
        for number in range(2, RUNS):
            shutil.copytree(earlier.private, (run := RunDir(earlier.path.with_name(f"{number:05d}-x"))).private)
            shutil.copy(earlier.info, run.info)
        without_flag(f"{RUNS:,} earlier runs", submission)
        without_flag(f"{MANY_JOBS:,} jobs", replace(submission, jobs=submission.jobs * (MANY_JOBS // JOBS)))


if __name__ == "__main__":
    main()
