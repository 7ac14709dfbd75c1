"""What any release has stored opens and resumes, and what a later one has stored is refused.

See docs/reference/formats.md.
"""

import csv
import json
import runpy

import pytest
import torch
from click.testing import CliRunner

from labq.data import RecordedDataset
from labq.errors import BadInput
from producers import cli
from tests.formats.samples import FOLDER, SAID, VERSIONS, released, restore_ledger, unpack
from tests.jobs import states
from tests.waiting import wait_until


def each(kind):
    return pytest.mark.parametrize("sample", released(kind), ids=lambda path: path.name.partition(".")[0])


def newest(kind):
    return FOLDER / f"{kind}-{VERSIONS[kind]}.tar.gz"


def assert_covers(now, then):
    """Equal, but that `now` may have gained keys."""
    if isinstance(then, dict):
        for key in then:
            assert_covers(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_covers(*pair)
    else:
        assert now == then


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def replace_once(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("kind", VERSIONS)
def test_each_version_of_a_format_has_its_sample(kind):
    assert {path.name for path in released(kind)} == {f"{kind}-{n}.tar.gz" for n in range(1, VERSIONS[kind] + 1)}


@each("run")
def test_a_released_run_reads_as_it_did(local, sample):
    unpack(sample, local.dir)
    for name, arguments in SAID.items():
        read = json.loads if name.endswith(".json") else lambda text: list(csv.DictReader(text.splitlines()))
        assert_covers(read(local.labq(*arguments).stdout), read((local.dir / "said" / name).read_text()))
    assert "told to fail" in local.labq("logs", "0").stdout


@each("run")
def test_a_released_run_resumes_with_only_what_is_missing(lab, sample):
    unpack(sample, lab.dir)
    run = lab.run_dir(0)
    rows, summary, started = lab.results(run), lab.summary(run), lab.lines("started")
    assert sorted(states(rows)) == ["failed", "skipped", "succeeded", "succeeded"]
    (lab.dir / "fail-2").unlink()
    result = run / "jobs/train.x-1_seed-7/result.json"
    accepted = result.read_text()
    for log in run.glob("jobs/*/attempts/*/log.txt"):  # so that no stored metric can be read anew
        log.unlink()
    lab.labq("grid", "sweep.yaml", "--resume")
    assert [line.split()[0] for line in lab.lines("started")[len(started) :]] == ["2", "2"]
    assert states(lab.results(run)) == ["succeeded"] * 4
    assert_covers([row for row in lab.results(run) if row["x"] == "1"], [row for row in rows if row["x"] == "1"])
    assert_covers(lab.summary(run)[1], summary[0])
    assert float(lab.summary(run)[0]["H_mean"]) == 2
    assert result.read_text() == accepted
    assert json.loads((run / "jobs/train.x-2_seed-7/result.json").read_text()).keys() >= json.loads(accepted).keys()


@each("run")
def test_a_released_search_goes_on_from_its_points(lab, sample):
    unpack(sample, lab.dir)
    rows = lab.results()
    lab.labq("resume", "1", "--set", "search.points=4")
    assert len(lab.results()) == 4
    assert_covers(lab.results()[:3], rows)


@each("dataset")
@pytest.mark.parametrize("format", ["files", "tar"])
def test_a_released_dataset_is_whole_and_grows(lab, sample, format):
    unpack(sample, lab.dir)
    assert "complete: 2 of 2 chunks" in lab.labq("verify", format).stdout
    frames = RecordedDataset(lab.dir / format)
    assert [int(frames[n]["camera"]["mask"][0, 0]) for n in range(len(frames))] == [0, 1, 10, 11]
    assert "1 of 3 jobs to run" in lab.labq("record", "--resume", format, "--set", "n_chunks=3").stderr
    train, val = (RecordedDataset(lab.dir / format, split) for split in ("train", "val"))
    assert (len(train) + len(val), val.key(0)) == (6, "1-1")


@each("checkpoint")
def test_a_released_checkpoint_resumes_to_the_weights_of_an_unbroken_training(tmp_path, sample):
    unpack(sample, tmp_path)
    line = runpy.run_path(str(tmp_path / "line.py"))["Line"]
    begun = []
    line.on_epoch_start = lambda self: begun.append(self.epoch)
    resumed, unbroken = line(epochs=4, out=tmp_path / "out"), line(epochs=4, out=tmp_path / "fresh")
    resumed.fit(), unbroken.fit()
    assert begun == [3, 4, 1, 2, 3, 4]
    torch.manual_seed(0)
    if torch.dropout(torch.ones(16), 0.2, True).eq(0).nonzero().flatten().tolist() != [0, 3]:
        pytest.skip("it resumed, but this build of torch draws other dropout masks than the one that made the sample")
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


@each("ledger")
def test_a_released_ledger_is_worked_off_with_no_resume(bare, sample):
    unpack(sample, bare.dir)
    restore_ledger(bare.ledger.redis, json.loads((bare.dir / "redis.json").read_text()))
    for hold in bare.dir.glob("hold-*"):
        hold.unlink()
    bare.start_worker(), bare.start_consumer()
    rows = bare.finished()
    assert [(row["state"], float(row["score"])) for row in rows] == [("succeeded", x) for x in range(1, 10)]
    assert [row["attempts"] for row in rows[:3]] == ["1", "2", "2"]


@pytest.mark.heavy
def test_status_lists_the_runs_while_the_first_releases_daemons_hold_the_ledger(bare):
    unpack(released("run")[0], bare.dir)
    redis = bare.ledger.redis
    redis.mset({"labq:version": 1, "labq:clock": (later := redis.time()[0] + 1000)})
    redis.zadd("labq:daemons", {"a worker": later})
    listing = bare.labq("status", code=3)
    assert "00001-search" in listing.stdout and listing.stderr.count("are using the ledger") == 1
    assert bare.status("0")["state"] == "failed"


def test_a_newer_run_is_refused_untouched(local):
    unpack(newest("run"), local.dir)
    run, version = local.run_dir(0), VERSIONS["run"]
    replace_once(run / "run.json", f'"format": {version}', f'"format": {version + 1}')
    replace_once(run / ".labq/plan.jsonl", "{", '{"novelty": 1, ')
    replace_once(run / "config.yaml", "name:", "novelty: 1\nname:")
    before, refusal = contents(run), f"has format {version + 1}, and this labq reads up to {version}. Upgrade labq."
    for arguments in (["resume", "0"], ["grid", "sweep.yaml", "--resume"], ["logs", "0", "x-1"], ["report", "0"]):
        assert refusal in local.labq(*arguments, code=2).stderr
    listing = local.labq("status")
    assert refusal in listing.stderr
    assert "00001-search" in listing.stdout
    assert contents(run) == before


def test_a_newer_dataset_is_refused_untouched(local):
    unpack(newest("dataset"), local.dir)
    dataset, version = local.dir / "tar", VERSIONS["dataset"]
    replace_once(dataset / "config.yaml", f"format {version}", f"format {version + 1}")
    before = contents(dataset)
    for arguments in (["verify", "tar"], ["record", "--resume", "tar"], ["record", "tar.yaml", "--overwrite"]):
        assert "Upgrade labq" in local.labq(*arguments, code=2).stderr
    with pytest.raises(BadInput, match="Upgrade labq"):
        RecordedDataset(dataset)
    assert contents(dataset) == before


def test_a_newer_checkpoint_is_refused_and_not_passed_over_for_the_one_before(tmp_path):
    unpack(newest("checkpoint"), tmp_path)
    last = tmp_path / "out/checkpoints/last.pt"
    torch.save({**torch.load(last, weights_only=True), "labq_checkpoint": VERSIONS["checkpoint"] + 1}, last)
    with pytest.raises(BadInput, match="Upgrade labq"):
        runpy.run_path(str(tmp_path / "line.py"))["Line"](epochs=4, out=tmp_path / "out").fit()


def test_a_newer_ledger_is_refused_untouched(bare):
    redis = bare.ledger.redis
    redis.set("labq:version", VERSIONS["ledger"] + 1)
    consumer = bare.spawn("python", "-m", "results")
    for arguments in (["run", "--", "true"], ["workers"]):
        assert "Upgrade labq" in bare.labq(*arguments, code=3).stderr
    wait_until(lambda: "Upgrade labq" in consumer.log.read_text(), "the consumer to say why it waits", 60)
    assert redis.keys() == ["labq:version"]


@each("paper")
def test_a_released_paper_record_still_tells_the_files_that_labq_wrote(local, sample):
    unpack(sample, local.dir)
    record = local.dir / "generated/labq-paper.json"
    then = json.loads(record.read_text())
    local.labq("paper", local.config("paper.yaml", runs=0, numbers={"second": {"where": {"x": 2}}}))
    assert {path.name for path in record.parent.iterdir()} == {"numbers.tex", record.name}
    record.write_text(json.dumps(then | {"format": VERSIONS["paper"] + 1}))
    assert "Upgrade labq" in local.labq("paper", code=2).stderr


@each("configs")
def test_a_releases_examples_and_the_configs_in_its_manual_plan_the_same_jobs(tmp_path, monkeypatch, sample):
    unpack(sample, tmp_path)
    monkeypatch.setenv("SMTP_PASSWORD", "x")
    for name, then in json.loads((tmp_path / "planned.json").read_text()).items():
        monkeypatch.chdir((config := tmp_path / name).parent)
        arguments = [then["verb"], config.name, "--dry-run", "--json"]
        now = CliRunner().invoke(cli.root, arguments, standalone_mode=False, catch_exceptions=False)
        assert_covers(json.loads(now.stdout), then["planned"])
