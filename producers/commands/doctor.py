"""`labq doctor`: check the cluster, and say how to mend what is wrong."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click

from broker import ondemand, redis_program
from labq.errors import ExitCode
from producers.commands import checks
from producers.commands.diagnosis import FAIL
from producers.planning.kinds import plan_config
from producers.terminal.text import say, screen_width, wrapped


@click.command()
@click.argument("config", required=False, type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--install-redis", is_flag=True, help="First get a Redis server, without root.")
def doctor(config: str | None, as_json: bool, install_redis: bool) -> ExitCode:
    """Check Redis, the workers, the hosts, the consumer and the mail server.

    With CONFIG, checks its output, queue, python and mail. No mail is sent.

    \b
      labq doctor
      labq doctor sweep.yaml
    """
    if install_redis:
        say("Getting Redis from the system's packages, or from conda-forge.")
        ondemand.private_home()
        say(f"It is {redis_program.install(redis_program.own_folder())}, where labq will find it.")
    diagnoses = []
    for each in checks.examine(_needs(config)):
        diagnoses.append(each)
        if not as_json:
            width, margin = screen_width() or 80, " " * 6
            lines = wrapped(f"{each.subject}: {each.text}", width, f"{each.grade:6}", margin)
            print(*lines, *wrapped(each.remedy, width, margin, margin), sep="\n", flush=True)
    if as_json:
        print(json.dumps([vars(each) for each in diagnoses], indent=1))
    if diagnoses[0].grade == FAIL:
        return ExitCode.NO_BROKER
    return ExitCode.FAILED if any(each.grade == FAIL for each in diagnoses) else ExitCode.OK


def _needs(config: str | None) -> checks.Needs:
    if not config:
        return checks.Needs(Path.cwd() / "runs", sys.executable)
    submission = plan_config(config)
    plan = submission.plan
    wants_cards = any(stage.resources.gpus != 0 for stage in plan.stages.values())
    queue, hosts = plan.policy.queue, plan.policy.hosts
    return checks.Needs(submission.output, plan.python, queue, submission.mail, wants_cards, submission.env, hosts)
