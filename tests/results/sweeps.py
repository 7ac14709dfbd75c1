"""Plans, jobs and outcomes made from known scores."""

from pathlib import Path

from labq.model.outcome import Outcome
from labq.model.spec import Goal, Job, Metric, Plan, Stage
from labq.model.states import State
from labq.model.values import Value
from results.code import Code
from results.rundir import RunDir


class Sweep:
    def __init__(self, stages=None, maximize=None, minimize=None, params=None, harmonic=None):
        """`stages` maps each stage to the names of its metrics."""
        self.plan = Plan(
            name="digits",
            source="/project",
            python="python",
            stages={
                name: Stage(name, metrics=[Metric(metric) for metric in metrics])
                for name, metrics in (stages or {"main": ["acc"]}).items()
            },
            params={name: Value.of(value) for name, value in (params or {}).items()},
            goal=Goal(maximize or minimize, bool(maximize)) if maximize or minimize else None,
            harmonic=harmonic or {},
        )
        self.jobs, self.outcomes = [], {}

    def __iter__(self):
        return iter((self.plan, self.jobs, self.outcomes))

    @property
    def results(self):
        return self.outcomes

    def code_of(self, outcome):
        """Of a run that stored no listing, so that sources with different digests differ in unknown files."""
        return Code(outcome.source or "one", RunDir(Path("/project/runs/00000-digits")))

    def add(self, point, results, dataset=None, stage="main", first_seed=1):
        """A job for each result, each with the next seed. A result is the stage's first metric, a dict of metrics, a
        state, an outcome, or None for a job that waits."""
        for seed, result in enumerate(results, first_seed):
            name = f"job{len(self.jobs)}"
            values = {key: value if isinstance(value, Value) else Value.of(value) for key, value in point.items()}
            self.jobs.append(Job(name, name, stage, values, dataset and Value.of(dataset), Value.of(seed)))
            if isinstance(result, (int, float)):
                result = {self.plan.stages[stage].metrics[0].name: result}
            if isinstance(result, dict):
                result = Outcome(State.SUCCEEDED, 1, result)
            if result is not None:
                self.outcomes[name] = Outcome(result) if isinstance(result, State) else result
        return self


def base_to_new():
    return Sweep({"train": ["base"], "test": ["new"]}, maximize="H", harmonic={"H": ["base", "new"]})
