"""What `labq clean` says that it would free."""

from labq.model.left import Left, write_left
from results.outputs import record, write_finished
from tests.results.page.pages import ran, view_of
from tests.results.sweeps import Sweep


def test_outputs_that_stayed_on_a_host_count_as_freed_and_not_as_hard_links(local):
    sweep = Sweep(maximize="acc")
    sweep.add({"lr": 1}, [ran(0, 1, acc=1)])
    view = view_of(local.dir / "runs", sweep)
    view.run.write_plan(view.plan, view.jobs)
    job = view.run.job(view.jobs[0].name)
    job.begin_attempt(1)
    record(view, view.outcomes)
    write_finished(view)
    write_left(job, Left("gpu1", "/there", {"out/model.pt": (5 * 10**9, 0, 0o644)}))
    said = local.labq("clean", "0", "--dry-run").stderr
    assert "5 GB on gpu1" in said and "which frees 5 GB" in said
    assert "hard links" not in said
