def test_report_compares_finished_runs_with_no_broker(lab):
    for name, score in (("low", "1{seed}"), ("high", "2{seed}")):
        keys = {"seeds": [1, 3], "metrics": {"acc": "acc: {}"}, "maximize": "acc"}
        lab.labq("grid", lab.config(f"{name}.yaml", command=f"echo acc: {score}", **keys))
    report = lab.labq("report", "low", "1", LABQ_BROKER=f"redis+socket://{lab.root}/absent.sock").stdout
    assert "| 00000-low  |     12.00 ± 1.41 |\n| 00001-high | **22.00 ± 1.41** |\n" in report
    assert lab.labq("report", "0", "--format", "latex", "--standalone").stdout.endswith("\\end{document}\n")
    assert "Did you mean acc?" in lab.labq("report", "0", "--metric", "ac", code=2).stderr
