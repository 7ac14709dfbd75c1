from results.outputs import record
from tests.results.page.pages import pickled, recording


def test_report_compares_finished_runs_with_no_broker(lab):
    for name, score in (("low", "1{seed}"), ("high", "2{seed}")):
        keys = {"seeds": [1, 3], "metrics": {"acc": "acc: {}"}, "maximize": "acc"}
        lab.labq("grid", lab.config(f"{name}.yaml", command=f"echo acc: {score}", **keys))
    report = lab.labq("report", "low", "1", LABQ_BROKER=f"redis+socket://{lab.root}/absent.sock").stdout
    assert "| 00000-low  |     12.00 ± 1.41 |\n| 00001-high | **22.00 ± 1.41** |\n" in report
    assert lab.labq("report", "0", "--format", "latex", "--standalone").stdout.endswith("\\end{document}\n")
    assert "Did you mean acc?" in lab.labq("report", "0", "--metric", "ac", code=2).stderr


def test_report_sums_up_the_dataset_of_a_record_run(local):
    view = recording(local.dir, [pickled()] * 2)
    run = view.run
    run.write_plan(view.plan, view.jobs)
    record(view, view.outcomes)
    run.finished.touch()
    assert local.labq("report", str(run.path), "--format", "csv").stdout.splitlines() == [
        "run,dataset,state,chunks,n_chunks,frames,train,val",
        f"{run.path.name},{local.dir / 'data'},complete,2,2,4,3,1",
    ]
    assert "| complete | 2      | 2        | 4      | 3     | 1   |" in local.labq("report", str(run.path)).stdout
