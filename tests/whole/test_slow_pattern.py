"""A user's regex costs her own job, and nobody else's."""

import pytest

from tests.jobs import STEERED, states
from tests.waiting import wait_until


@pytest.mark.heavy
def test_a_slow_pattern_fails_its_own_job_alone_and_the_remedy_works(bare):
    bare.start_worker(), bare.start_consumer()
    bare.write("job.py", STEERED + "    print([0.1234] * (100_000 if name == '2' else 0))")
    bare.write("hold-1", "")
    metrics = {"score": {"regex": r".*score: (\S+)"}}
    run = bare.submit(bare.config(command="python job.py {source} {x}", grid={"x": [1, 2]}, metrics=metrics))
    wait_until((run / "jobs/x-2/result.json").exists, "the pattern to be given up, several leases later", 120)
    (bare.dir / "hold-1").unlink()
    assert [(row["state"], row["attempts"]) for row in bare.finished()] == [("succeeded", "1"), ("failed", "1")]
    assert '"cause_code": "slow_pattern"' in (run / "jobs/x-2/result.json").read_text()
    assert "Begin it with fixed text" in bare.status()["jobs"][1]["reason"]
    bare.labq("resume", "0", "--set", r"metrics.score.regex=score: (\S+)")
    assert states(bare.results()) == ["succeeded"] * 2 and len(bare.lines("started")) == 2
