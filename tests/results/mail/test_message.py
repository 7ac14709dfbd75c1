import gzip
import os
import random

import pytest

from labq.model.outcome import Outcome
from labq.model.spec import Mail
from labq.model.states import State
from results.kinds import kind_of
from results.mail import message as mail
from results.mail.smtp import deliver
from results.tables.stored import results_table, summary_table, write_csv
from tests.results.page.pages import view_of
from tests.results.sweeps import Sweep
from tests.smtp import SmtpServer


@pytest.fixture(scope="module")
def server():
    with SmtpServer() as server:
        yield server


@pytest.fixture
def view(tmp_path):
    return view_of(tmp_path, Sweep())


@pytest.fixture
def run(view):
    return view.run


@pytest.fixture
def received(server, view):
    def received(sweep, label=view.label):
        view.label, view.plan, view.jobs, view.outcomes = label, *sweep
        deliver(mail.compose(kind_of(view), 3725), Mail(["ada@lab.test"], **server.settings), {})
        return server.mails.pop()

    return received


def test_a_finished_run_mails_its_time_table_and_csvs(run, received):
    sweep = Sweep(maximize="acc").add({"who": "Al"}, [70, 72]).add({"who": "Zoë"}, [80, 82])
    write_csv(run.results_csv, results_table(*sweep))
    write_csv(run.summary_csv, summary_table(*sweep))
    got = received(sweep)
    assert got.subject == "[labq] FINISHED: ada-00000-digits"
    for body in (got.text, got.html):
        assert "Time taken: 1 h 2 min" in body
        assert body.index("Zoë") < body.index("81.00 ± 1.41") < body.index("71.00 ± 1.41")
    assert got.attachments == {path.name: path.read_bytes() for path in (run.results_csv, run.summary_csv)}


def test_a_failed_run_mails_its_causes_and_what_did_succeed(run, received):
    run.job("job1").begin_attempt(1).log.write_bytes(b"caf\xe9\nOut of memory\n")
    got = received(Sweep().add({}, [70.5, Outcome(State.FAILED, 1, cause="exit code 3"), State.CANCELLED]))
    assert got.subject.startswith("[labq] FAILED")
    for body in (got.text, got.html):
        for text in ("1 job: exit code 3", "Out of memory", "70.50", "1/3", "labq resume"):
            assert text in body


def test_a_cancelled_run_says_so_and_why(received):
    got = received(Sweep().add({}, [1, Outcome(State.CANCELLED, cause="abort.txt asked")]))
    assert got.subject.startswith("[labq] CANCELLED")
    assert "Cancelled: abort.txt asked" in got.text


@pytest.mark.parametrize(
    "label", ["Zoë\r\nBcc: x@lab.test", "=?utf-8?q?a=0D=0ABcc:_x@lab.test?=", os.fsdecode(b"\xff")]
)
def test_text_adds_no_header_and_no_markup(received, label):
    sweep = Sweep(params={"<i>": "</p>"}).add({"<b>": "<script>"}, [1])
    got = received(sweep.add({"<b>": "&lt;"}, [Outcome(State.FAILED, 1, cause="</pre><img>")]), f"{label}<u>")
    assert (got.message["Bcc"], got.recipients) == (None, ["ada@lab.test"])
    assert got.subject.endswith("<u>")
    assert "&amp;lt;" in got.html
    for tag in ("<i>", "<b>", "<script>", "<img>", "<u>"):
        assert tag not in got.html
        assert tag in got.text


def test_a_huge_run_makes_a_small_mail(run, received, monkeypatch):
    monkeypatch.setattr(mail, "MAX_ATTACHMENT_BYTES", 10_000)
    sweep = Sweep()
    for n in range(500):
        sweep.add({"n": n}, [n, Outcome(State.FAILED, 1, cause=f"cause {n}", hint="long line\n" * 500)])
    run.summary_csv.write_bytes(b"1,2\n" * 10_000)
    run.results_csv.write_bytes(random.Random(0).randbytes(20_000))
    got = received(sweep)
    assert len(got.message.as_bytes()) < 150_000
    assert gzip.decompress(got.attachments["summary.csv.gz"]) == run.summary_csv.read_bytes()
    assert len(got.attachments) == 1
    for text in ("results.csv is too large", "450 more in summary.csv", f"the rest is in {run.error_file}"):
        assert text in got.text


def test_the_mail_names_an_incomplete_point_that_is_better(run, received):
    run.finished.touch()
    message = received(Sweep(maximize="acc").add({"x": 1}, [90, 91]).add({"x": 2}, [97, State.FAILED])).message
    for kind in ("plain", "html"):
        assert "An incomplete point is better so far: acc 97 with x=2" in message.get_body([kind]).get_content()
