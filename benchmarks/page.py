"""`labq ui` in Chromium against its targets, with TensorBoard on the same curves."""

import argparse
import json
import statistics
import subprocess
import time
import urllib.request
from contextlib import suppress
from io import BytesIO

import numpy as np
import psutil
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmarks import report
from benchmarks.harness import Project, met, peak_megabytes, print_machine, print_table, say, wait_until
from labq.model.outcome import Outcome
from labq.model.spec import Goal, Job, Metric, Plan, Stage
from labq.model.states import State
from labq.model.values import Value
from labq.reading.reports import Reports, doubles
from labq.reading.sources import source_id
from labq.reading.stored import Stored, write_stored
from producers.commands.ui.shelf import key_of
from results.kinds import kind_of
from results.outputs import record, write_finished, write_tables
from results.page.writer import PageWriter
from results.rundir import RunDir, RunInfo
from results.view import RunView
from tests.browser import chromium
from tests.lab import free_port

SEEDS, SPIKE, REPEATS = 3, 9.0, 3
# Each ends when the frame after its condition has been painted.
UNTIL = """
    const done = arguments[arguments.length - 1], began = %s;
    %s;
    const look = () => requestAnimationFrame(() => (%s) ? setTimeout(() => done(performance.now() - began)) : look());
    look();
"""
LINES = "(document.querySelector('.plot')?.plot.chart.lines ?? [])"
TENSORBOARD_DRAWN = """
    performance.getEntriesByType('resource').some(each => each.name.includes('timeSeries'))
    && document.querySelector('scalar-card line-chart canvas, scalar-card line-chart svg path')
    && !document.querySelector('scalar-card mat-spinner')
"""
TICKER = """
import time, labq
for step in range(1000):
    labq.log(step=step, at=time.time())
    time.sleep(1.37)
"""


def finish(view):
    view.run.write_plan(view.plan, view.jobs)
    record(view, view.outcomes)
    write_tables(view)
    PageWriter().write(kind_of(view))
    write_finished(view)
    return view.run


def curves_run(project, count, steps):
    """Noisy falling losses, each with one spike: stored as a finished job's are, and as TensorBoard's events."""
    run, dice = RunDir.create(project.dir / "runs", "curves"), np.random.default_rng(0)
    run.write_info(RunInfo("c", "bench"))
    view, x = RunView(run, None), np.arange(steps, dtype=float)
    view.plan = Plan("curves", ".", "python", {"main": Stage(metrics=[Metric("loss")])}, goal=Goal("loss", False))
    events = _event_writer(steps)
    for number in range(count):
        y = 2 * np.exp(-x / steps * (3 + number / 50)) + number / count + dice.normal(0, 0.03, steps)
        y[dice.integers(steps)] = SPIKE
        name = f"job{number}"
        view.jobs.append(Job(name, name, point={"x": Value.of(number // SEEDS)}, seed=Value.of(number % SEEDS)))
        view.outcomes[name] = Outcome(State.SUCCEEDED, 1, {"loss": float(y[-1])}, started=1e9, seconds=1)
        reports = Reports(doubles(y.tobytes()), doubles(x.tobytes()), doubles((1e9 + x).tobytes()), count=steps)
        write_stored(run.job(name).begin_attempt(1), Stored({source_id(Metric("loss")): reports}, ["loss"]))
        events(project.root / "events" / name, y)
    return finish(view)


def _event_writer(steps):
    """TensorBoard's writer takes 30 microseconds an event in Python, so its records are made as arrays, and checked."""

    def encoded(step, value):
        event, file = Event(wall_time=1e9, step=step), BytesIO()
        event.summary.value.add(tag="loss", simple_value=value)
        RecordWriter(file).write(event.SerializeToString())
        return file.getvalue()

    first = 1 << 14  # from here to two million, a step takes three bytes
    rows = np.tile(np.frombuffer(encoded(first, 0.5), np.uint8), (steps, 1))
    numbers = np.arange(first, first + steps)
    rows[:, 22:25] = np.stack([numbers & 127 | 128, numbers >> 7 & 127 | 128, numbers >> 14], 1)
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = np.where(table & 1, table >> 1 ^ np.uint32(0x82F63B78), table >> 1)

    def crc_over(columns, crc):
        for column in columns.T:
            crc = table[(crc ^ column) & 255] ^ crc >> 8
        return crc

    start = crc_over(rows[:, 12:-8], np.full(steps, 0xFFFFFFFF, np.uint32))

    def write(folder, values):
        rows[:, -8:-4] = values.astype("<f4").view(np.uint8).reshape(-1, 4)
        crc = ~crc_over(rows[:, -8:-4], start)
        rows[:, -4:] = ((crc >> 15 | crc << 17) + np.uint32(0xA282EAD8)).astype("<u4").view(np.uint8).reshape(-1, 4)
        assert rows[-1].tobytes() == encoded(first + steps - 1, values[-1])
        folder.mkdir(parents=True)
        rows.tofile(folder / "events.out.tfevents.1.bench")

    return write


class Server:
    """A `labq ui` that has read no run yet."""

    def __init__(self, project, browser):
        argv, self.browser = ["labq", "ui", "--port", "0"], browser
        self.child = subprocess.Popen(
            argv, cwd=project.dir, env=project.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        project.callback(self.child.kill)
        self.url = self.child.stdout.readline().strip()
        browser.get(self.url)
        self.seconds("", "document.querySelector('#runs')")

    def open(self, view, condition):
        """Seconds from asking the browser for an address."""
        self.browser.get("about:blank")
        self.browser.get(f"{self.url}&{view}")
        return self.browser.execute_async_script(UNTIL % (0, "", condition)) / 1000

    def seconds(self, action, condition):
        return self.browser.execute_async_script(UNTIL % ("performance.now()", action, condition)) / 1000

    def stop(self):
        peak = peak_megabytes(self.child)
        self.browser.get("about:blank")
        self.child.kill()
        return peak


def measure_labq(project, browser, table, curves, count):
    server, found = Server(project, browser), {}
    found["open"] = server.open(f"run={key_of(table)}&rows=jobs", "document.querySelector('#jobs td')")
    server.seconds("", "document.querySelector('#curves .notice:not(.loading)')")
    typing = "const box = document.querySelector('.search'); box.value = '%s'; box.dispatchEvent(new Event('input'))"
    counted = "document.querySelector('#row-count').textContent.includes(' of ')"
    found["filter"] = max(server.seconds(typing % text, counted) for text in ("act=1 acc>0.5", "failed", "width<9"))
    tick = "document.querySelector('th input').click()"
    for name, view, lines in (("seeds", "seeds=1", count), ("means", "", count // SEEDS)):
        server.open(f"run={key_of(curves)}&pick=/&{view}", "document.querySelector('#curves .notice:not(.loading)')")
        found[name] = server.seconds(tick, f"{LINES}.length === {lines}")
        if name == "seeds":
            found["spikes"] = browser.execute_script(f"return {LINES}.filter(line => line.y.includes({SPIKE})).length")
    return found | {"memory": server.stop()}


def measure_delay(project, browser):
    """The longest time from `labq.log` to the chart, of eight values."""
    (project.dir / "ticker.py").write_text(TICKER)
    project.grid("--detach", command="python ticker.py", output=str(project.dir / "runs"))
    server, last = Server(project, browser), f"{LINES}[0]?.y.at(-1)"
    server.open(f"run={key_of(RunDir.under(project.dir / 'runs')[-1])}", last)
    delays = []
    for _ in range(8):
        server.seconds(f"const before = {last}", f"{last} > before && (window.delay = Date.now() / 1000 - {last})")
        delays.append(browser.execute_script("return window.delay"))
    server.stop()
    return max(delays)


def measure_tensorboard(project, browser, count):
    """With its defaults, which keep a sample of 1,000 values of each curve."""
    url, began = f"http://127.0.0.1:{(port := free_port())}", time.monotonic()
    process = project.start("tensorboard", "--logdir", "events", "--host", "127.0.0.1", "--port", str(port))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        with suppress(OSError), opener.open(url + path) as reply:
            return json.load(reply)
        return {}

    try:
        wait_until(lambda: time.sleep(0.2) or sum(map(bool, get("/data/plugin/scalars/tags").values())) == count)
        read_s = time.monotonic() - began
        spikes = sum(
            any(value == SPIKE for *_, value in get(f"/data/plugin/scalars/scalars?tag=loss&run=job{n}"))
            for n in range(count)
        )
        browser.get(f"{url}/#timeseries")
        draw_s = browser.execute_async_script(UNTIL % (0, "", TENSORBOARD_DRAWN)) / 1000
        memory = sum(map(peak_megabytes, [process, *process.children(recursive=True)]))
    finally:
        for each in process.children(recursive=True):
            with suppress(psutil.Error):
                each.kill()
    return read_s, draw_s, spikes, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("jobs", 10_000), ("curves", 300), ("steps", 100_000), ("repeats", REPEATS)):
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args()
    print_machine()
    with Project(LABQ_USER="bench") as project, chromium() as browser:
        browser.set_script_timeout(600)
        say("Writing the runs.")
        table = finish(report.sweep(project.dir / "runs", size.jobs))
        curves = curves_run(project, size.curves, size.steps)
        tries = [measure_labq(project, browser, table, curves, size.curves) for _ in range(size.repeats)]
        ours = {name: statistics.median(each[name] for each in tries) for name in tries[0]}
        say(f"labq: {ours}")
        delay = measure_delay(project, browser)
        project.run("labq", "down")
        say(f"A new value: {delay:.2f} s")
        read_s, draw_s, spikes, memory = measure_tensorboard(project, browser, size.curves)

    def timed(what, seconds, target_s, peer=""):
        return what, f"{seconds:.2f} s", f"{target_s:g} s, {met(seconds <= target_s)}", peer

    peer = f"{draw_s:.1f} s ({draw_s / ours['seeds']:.1f} times), after {read_s:.0f} s of reading"
    rows = [
        timed(f"a run of {size.jobs:,} jobs is usable", ours["open"], 1),
        timed("a filter answers", ours["filter"], 0.1),
        timed(f"{size.curves} curves of {size.steps:,} steps are drawn", ours["seeds"], 1, peer),
        timed(f"the same, as means of {SEEDS} seeds", ours["means"], 1, "cannot"),
        ("spikes kept", f"{ours['spikes']:.0f}", f"{size.curves}, {met(ours['spikes'] == size.curves)}", spikes),
        timed("a new value shows", delay, 2),
        (
            "the server's peak memory",
            f"{ours['memory']:.0f} MB",
            f"300 MB, {met(ours['memory'] < 300)}",
            f"{memory:.0f} MB",
        ),
    ]
    print_table(["", "labq", "target", "TensorBoard"], rows)


if __name__ == "__main__":
    main()
