"""An attempt that resumes continues the numbers before it, one that starts over does not, and a doubt is told."""

import json
from dataclasses import replace

import pytest

from labq.model.outcome import Notice, Outcome
from labq.model.paths import JobDir
from labq.model.spec import Checkpoint, Metric, Stage
from labq.reading.scoring import note_files_before, score

BEST = Metric("acc", text="acc {}", keep="max")
GIVEN, UNKNOWN = {"checkpoint": "ckpt.pt"}, {"checkpoint": None}


class Job:
    def __init__(self, path, metric, **keys):
        self.dir, self.stage = JobDir(path / "job"), Stage(metrics=[metric], **keys)

    def attempt(self, printed="", found=None, logged=(), appended=None, encoding="utf-8", mode="a"):
        self.last = self.dir.begin_attempt(self.dir.last_attempt() + 1)
        note_files_before(self.stage, self.last, [self.dir.out])
        self.last.log.write_text(printed)
        if found:
            self.last.found.write_text(json.dumps(found))
        self.last.logged.write_text("".join(json.dumps({"step": s, "metrics": {"acc": n}}) + "\n" for s, n in logged))
        if appended:
            with open(self.dir.out / "m", mode, encoding=encoding) as file:
                file.write(appended)
        return self

    def read(self):
        outcome = score(self.stage, self.last, [self.dir.out], Outcome(source="new"))
        return outcome.metrics.get("acc"), *(notice.code for notice in outcome.notices)


@pytest.mark.parametrize(
    ("keep", "printed", "found", "expected"),
    [
        ("max", "acc 0.7\n", GIVEN, (0.95,)),
        ("max", "acc 0.7\n", None, (0.7,)),
        ("max", "acc 0.7\n", UNKNOWN, (0.7, "may_have_resumed")),
        ("max", "acc 0.99\n", UNKNOWN, (0.99,)),
        ("last", "acc 0.7\n", UNKNOWN, (0.7,)),
        ("last", "nothing left\n", GIVEN, (0.9,)),
        ("last", "nothing left\n", UNKNOWN, (None, "may_have_resumed")),
        ("min", "acc 0.92", GIVEN, (0.9,)),
    ],
)
def test_earlier_numbers_count_if_the_attempt_resumed(tmp_path, keep, printed, found, expected):
    job = Job(tmp_path, replace(BEST, keep=keep)).attempt("acc 0.95\nacc 0.9\nacc 0.")
    assert job.attempt(printed, found).read() == expected


def test_nothing_counts_from_before_a_fresh_start(tmp_path):
    assert Job(tmp_path, BEST).attempt("acc 9\n").attempt("acc 2\n").attempt("acc 1\n", GIVEN).read() == (2,)


def test_naming_the_checkpoint_of_a_script_that_resumes_by_itself_settles_the_doubt(tmp_path):
    job = Job(tmp_path, BEST, checkpoint=Checkpoint("ckpt.pt"))
    assert job.attempt("acc 0.95\n").attempt("", UNKNOWN).attempt("", GIVEN).read() == (0.95,)


@pytest.mark.parametrize(("step", "best"), [(4, 0.99), (3, 0.95), (1, 0.7)])
def test_logged_steps_show_where_it_went_on_and_a_repeated_step_has_its_later_value(tmp_path, step, best):
    job = Job(tmp_path, Metric("acc", keep="max")).attempt(logged=[(1, 0.5), (2, 0.95), (3, 0.99)])
    assert job.attempt(found=UNKNOWN, logged=[(step, 0.7)]).read() == (best,)


def test_a_trainer_resumes(tmp_path):
    job = Job(tmp_path, Metric("other", key="acc"), is_trainer=True).attempt(logged=[(1, 0.5)])
    assert job.attempt(found=UNKNOWN).read() == (0.5,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(("found", "least"), [(GIVEN, 0.2), (None, 0.5)])
@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        ("acc {}", "acc 0.2\nacc 0.", "acc 0.5\n"),
        (None, "n,acc\n1,0.2\n2,0.", "2,0.5\n"),
        (None, '{"acc": 0.2}\n{"acc": 0.', '{"acc": 0.5}\n'),
    ],
)
def test_a_file_goes_on_after_a_torn_line_in_any_encoding(tmp_path, encoding, found, least, text, old, new):
    job = Job(tmp_path, Metric("acc", text, file="m", keep="min")).attempt(appended=old, encoding=encoding)
    assert job.attempt(found=found, appended=new, encoding=encoding).read() == (least,)


@pytest.mark.parametrize(("epoch", "best"), [(3, 0.95), (1, 0.7)])
def test_the_epochs_in_an_appended_table_show_whether_it_resumed(tmp_path, epoch, best):
    job = Job(tmp_path, Metric("acc", file="m", keep="max")).attempt(appended="epoch,acc\n1,0.5\n2,0.95\n")
    assert job.attempt(found=UNKNOWN, appended=f"{epoch},0.7\n").read() == (best,)


def test_a_resumed_script_that_writes_over_its_table_is_remarked_on(tmp_path):
    job = Job(tmp_path, Metric("acc", file="m", keep="max")).attempt(appended="acc\n0.95\n")
    assert job.attempt(found=GIVEN, appended="acc\n0.7\n", mode="w").read() == (0.7, "file_rewritten")


def test_an_unreadable_value_of_an_earlier_attempt_does_not_fail_the_job(tmp_path):
    assert Job(tmp_path, BEST).attempt("acc 0.9…\n").attempt("acc 0.7\n", GIVEN).read() == (0.7, "unread_attempt")


def test_what_an_abandoned_warm_start_printed_does_not_count(tmp_path):
    job = Job(tmp_path, BEST).attempt("acc 9\nacc 1\n")
    job.last.restarted.write_text("6")
    assert job.read() == (1,)


def test_scoring_again_replaces_only_its_own_notices(tmp_path):
    job, other = Job(tmp_path, BEST).attempt("acc 1\nacc nan\n"), Notice("repeated_files", "...")
    first = score(job.stage, job.last, [job.dir.out], Outcome(notices=[other]))
    assert len(first.notices) == 2 and score(job.stage, job.last, [job.dir.out], first) == first
    assert score(Stage(metrics=[replace(BEST, keep="last")]), job.last, [job.dir.out], first).notices == [other]
