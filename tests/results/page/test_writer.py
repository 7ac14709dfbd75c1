import time

from labq.model.states import State
from results.kinds import kind_of
from results.page import writer
from tests.results.page.pages import Page, ran, view_of
from tests.results.sweeps import Sweep
from tests.waiting import wait_until

JOB = """
    import os, time, labq
    labq.log(step=1, loss=3.0)
    labq.log(step=2, loss=2.0)
    for step, gate in ((3, "more"), (4, "end")):
        while not os.path.exists(os.path.join({folder!r}, gate)):
            time.sleep(0.02)
        labq.log(step=step, loss=1 / step)
"""


def test_the_page_follows_a_running_job_and_is_final_before_the_run_is_marked_finished(lab):
    lab.write("job.py", JOB.format(folder=str(lab.dir)))
    run = lab.submit(lab.config(command="python job.py"))

    def drawn():
        lines = Page(run / "report.html").lines("loss") if (run / "report.html").exists() else {}
        return sum(len(line["x"]) for line in lines.values())

    wait_until(lambda: drawn() == 2, "the curve's start", 90)
    assert Page(run / "report.html").head["shares"] == [["running", 1, 100]]
    lab.write("more", "")
    wait_until(lambda: drawn() == 3, "the curve to grow", 90)
    lab.write("end", "")
    lab.finished(run)
    assert drawn() == 4 and Page(run / "report.html").head["verdict"] == "succeeded"
    assert (run / "report.html").stat().st_mtime_ns <= (run / "_finished.txt").stat().st_mtime_ns


def test_a_page_that_cannot_be_written_is_logged_once_and_raises_nothing(tmp_path, caplog):
    view, page = view_of(tmp_path, Sweep().add({}, [1])), writer.PageWriter()
    view.run.report.mkdir()
    assert [page.write(kind_of(view)) for _ in range(2)] == [False, False]
    assert caplog.text.count("report.html could not be written") == 1


def test_a_section_that_fails_leaves_the_others(tmp_path):
    view = view_of(tmp_path, Sweep().add({}, [ran(0, 1, acc=1), ran(0, 1, State.FAILED, cause=["no text"])]))
    assert writer.PageWriter().write(kind_of(view))
    page = Page(view.run.report)
    assert "failures" in page.head["missing"] and page.analysis["timeline"] and page.tiles()


def test_a_costly_page_is_written_less_often_and_a_late_change_is_not_lost(tmp_path, monkeypatch):
    view, page, now, render = view_of(tmp_path, Sweep().add({}, [1])), writer.PageWriter(), [0], writer.render
    kind, written = kind_of(view), []

    def slowly(parts):
        written.append(now[0])
        now[0] += 3
        return render(parts)

    monkeypatch.setattr(writer, "render", slowly)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    while now[0] < 300:
        page.keep_current(kind, has_moved=now[0] < 80)
        now[0] += 1
    assert written == [0, 5, 68, 131]
