"""Runs made in this process from plans and outcomes, and their pages' data."""

import base64
import json
import math
import pickle
import random
from dataclasses import replace
from html.parser import HTMLParser

from labq.model.outcome import Outcome
from labq.model.search import Dimension, Search
from labq.model.spec import Job
from labq.model.states import State
from labq.model.values import Value
from results.kinds import kind_of
from results.page.rendering import part_of
from results.page.writer import PageWriter
from results.recording.dataset import Dataset
from results.rundir import Commit, RunDir, RunInfo
from results.view import RunView
from tests.results.sweeps import Sweep

T0 = 1_700_000_000
HOSTILE = "</script></style></title>\"'><img src=//x.invalid/a onerror=alert(1)>{{7*7}}&lt;\x00\x1b[31m\udc80\u202e"


class Page(HTMLParser):
    """A report.html: its tags, and the parts of its data, by name."""

    def __init__(self, path):
        super().__init__()
        self.source, self.tags = path.read_text("utf-8"), []
        self.feed(self.source)
        for name in ("head", "table", "analysis", "faults", "curves"):
            setattr(self, name, json.loads(part_of(self.source, name)))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def rows(self, by_dataset=False):
        """Each point's rank, parameters, figures and n, as text."""
        table, rows = self.table, []
        for _, rank, _, places, _, means in table["points"]:
            params = [values[at][0] for (*_, values), at in zip(table["params"], places, strict=True) if at is not None]
            for dataset, figures, n, planned in means[:-1] if by_dataset else means[-1:]:
                where = [table["datasets"][dataset][0]] if by_dataset else []
                numbers = [" ".join(figure[1:]).strip() for figure in figures]
                rows.append([str(rank or ""), *params, *where, *numbers, f"{n}/{planned}"])
        return rows

    def tiles(self):
        return [" ".join(filter(None, tile)) for tile in self.head["tiles"]]

    def charts(self):
        return {chart["title"]: chart for chart in (self.analysis.get("effects") or [[]])[0]}

    def lines(self, name, by_time=False, smooth=1):
        """By job. A mean's is None."""
        lines = (line for line in self.curves["lines"] if (line["by_time"], line["smooth"]) == (by_time, smooth))
        return {line["job"]: line for line in lines if line["name"] == name}

    def frames(self):
        return {key: pictures for key, _, pictures in self.analysis["frames"]}

    def pictures(self):
        return [base64.b64decode(url.partition(",")[2]) for each in self.frames().values() for _, url in each]


def dots(chart):
    """Each dot's place, by its tip."""
    return {tip: (x, y) for x, y, _, tip, *_ in chart["dots"]}


def view_of(root, sweep, **info):
    run = RunDir.create(root, "digits")
    run.write_info(RunInfo(**{"id": "r", "user": "ada", "host": "desk", "created": "2026-03-01T09:30:00+0000", **info}))
    view = RunView(run, None)
    view.plan, view.jobs, view.outcomes = sweep
    return view


def write(view, writer=None, kind=None):
    assert (writer or PageWriter()).write(kind or kind_of(view))
    assert '"missing":[]' in view.run.report.read_text("utf-8")
    return view.run.report


def page_of(view, *arguments):
    return Page(write(view, *arguments))


def ran(start, seconds, state=State.SUCCEEDED, host="box", gpus=(0,), cause=None, **metrics):
    return Outcome(state, 1, metrics, cause, host=host, gpus=list(gpus), started=T0 + start, seconds=seconds)


def log(view, job, records, attempt=1):
    """Append (step, metrics) pairs, as `labq.log` does."""
    folder = view.run.job(job).attempt(attempt)
    folder.path.mkdir(parents=True, exist_ok=True)
    with open(folder.logged, "a") as file:
        file.writelines(
            json.dumps({"time": T0 + 2 * n, "step": step, "metrics": metrics}) + "\n"
            for n, (step, metrics) in enumerate(records)
        )


def search(points):
    """Only `lr` matters, and 1e-3 is best. Every fifth point is pruned."""
    sweep, draw = Sweep({"main": ["loss"]}, minimize="loss"), random.Random(0)
    space = {"lr": Dimension("log", 1e-5, 1e-1), "dropout": Dimension("uniform", 0, 0.5)}
    sweep.plan = replace(sweep.plan, search=Search("random", points, space=space))
    for n in range(points):
        exponent = draw.uniform(-5, -1)
        outcome = ran(n, 1, State.PRUNED) if n % 5 == 4 else ran(n, 1, loss=1 + (exponent + 3) ** 2)
        sweep.add({"lr": 10**exponent, "dropout": draw.uniform(0, 0.5)}, [outcome])
    return sweep


def hostile(root):
    """With `HOSTILE` in every field that a user or her job can fill."""
    x = HOSTILE
    sweep = Sweep({x: [x], "b": ["m"]}, maximize=x, params={f"{x}2": x}, harmonic={f"{x}H": [x, "m"]})
    sweep.plan.stages[x] = replace(sweep.plan.stages[x], command=[x])
    failure = replace(ran(0, 1, State.FAILED, host=x, cause=x), hint=x)
    for n in range(2):
        for dataset in (x, "plain"):
            sweep.add({x: f"{x}{n}"}, [replace(ran(n, 1, host=x), metrics={x: n}), failure], dataset, x)
    for job in sweep.jobs[:]:
        name = f"{job.name}\"'><img src=a onerror=alert(2)>"
        sweep.jobs[sweep.jobs.index(job)] = replace(job, name=name)
        sweep.outcomes[name] = sweep.outcomes.pop(job.name)
    view = view_of(root, sweep, user=x, host=x, created=x, source_digest=x, git=Commit(x, None, None))
    for job in view.jobs:
        view.run.job(job.name).begin_attempt(1).log.write_text(x, errors="backslashreplace")
        log(view, job.name, [(1, {x: 1}), (2, {x: math.pi})])
    return view


def recording(root, frames, format="files", n_chunks=2, n_whole=2):
    """Each whole chunk holds `frames`, which are pickles already."""
    dataset, sweep = Dataset(str(root / "data"), 0, n_chunks, len(frames), 0.75, format), Sweep()
    sweep.plan = replace(sweep.plan, kind="record", dataset=dataset)
    dataset.dir.private.mkdir(parents=True)
    for seed in dataset.seeds:
        sweep.jobs.append(Job(f"chunk{seed}", str(seed), seed=Value.of(seed)))
        if seed < n_whole:
            sweep.outcomes[f"chunk{seed}"], chunk = ran(seed, 1), dataset.chunk(seed)
            with chunk.staging() as folder:
                chunk.commit(folder, chunk.write(folder, frames))
            chunk.settle()
    if n_whole == n_chunks:
        dataset.write_split()
    return view_of(root, sweep)


def pickled(**camera):
    return pickle.dumps({"camera": camera}, 4)
