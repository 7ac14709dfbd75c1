"""`labq doctor`: check the cluster, and say how to mend what is wrong."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click

from labq.errors import ExitCode
from producers.commands import checks
from producers.planning.kinds import plan_config
from producers.terminal.text import screen_width, wrapped


@click.command()
@click.argument("config", required=False, type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(config: str | None, as_json: bool) -> ExitCode:
    """Check Redis, the workers, the consumer and the mail server.

    With CONFIG, checks its output, queue, python and mail. No mail is sent.

    \b
      labq doctor
      labq doctor sweep.yaml
    """
    findings = []
    for finding in checks.examine(_needs(config)):
        findings.append(finding)
        if not as_json:
            width, margin = screen_width() or 80, " " * 6
            print(*wrapped(f"{finding.subject}: {finding.text}", width, f"{finding.grade:6}", margin), sep="\n")
            print(*(f"{line}\n" for line in wrapped(finding.remedy, width, margin, margin)), sep="", end="", flush=True)
    if as_json:
        print(json.dumps([vars(finding) for finding in findings], indent=1))
    if findings[0].grade == checks.FAIL:
        return ExitCode.NO_BROKER
    return ExitCode.FAILED if any(finding.grade == checks.FAIL for finding in findings) else ExitCode.OK


def _needs(config: str | None) -> checks.Needs:
    if not config:
        return checks.Needs(Path.cwd() / "runs", sys.executable)
    submission = plan_config(config)
    return checks.Needs(submission.output, submission.plan.python, submission.plan.policy.queue, submission.mail)
