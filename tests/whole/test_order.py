"""The order in which a real run's jobs start."""

import json
import time

from tests.waiting import wait_until

JOB = """
    import os, sys, time
    home, name = sys.argv[1], sys.argv[2] + sys.argv[3]
    with open(home + "/started", "a") as log:
        print(name, file=log)
    while os.path.exists(f"{home}/hold-{name}"):
        time.sleep(0.02)
"""


def test_a_run_learns_from_its_first_seeds_and_the_next_run_from_it_and_tables_keep_their_order(lab):
    lab.write("job.py", JOB)
    lab.write("hold-b1", ""), lab.write("hold-c1", "")
    command = "python job.py {source} {x} {seed}"
    lab.config(command=command, grid={"x": list("abc")}, seeds=[1, 2], max_parallel=1, warm=False)
    run = lab.submit()
    wait_until(lambda: lab.lines("started") == ["a1", "b1"], "the second point's first seed", 60)
    began, ledger = time.monotonic(), lab.ledger
    first_s = ledger.outcome(id := json.loads((run / "run.json").read_text())["id"], "x-a_seed-1").seconds
    wait_until(lambda: time.monotonic() - began > 2 * first_s + 0.5, "b to be clearly the longer")
    (lab.dir / "hold-b1").unlink()
    ready = f"labq:run:{id}:ready:main"
    wait_until(lambda: ledger.redis.lrange(ready, 0, -1) == [f"x-{x}_seed-2" for x in "cba"], "a to go last")
    lab.labq("cancel", run)
    assert [row["x"] + row["seed"] for row in lab.finished()] == ["a1", "a2", "b1", "b2", "c1", "c2"]
    lab.write("started", ""), (lab.dir / "hold-c1").unlink()
    lab.labq("grid", "sweep.yaml", "--set", "grid.x=[a,b]", "--set", "seeds=[3]")
    assert lab.lines("started") == ["b3", "a3"]
