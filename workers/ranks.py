"""A job's ranks on one host, which fail as one, and finding the rank whose end explains a whole group's."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from labq.model.paths import AttemptDir
from labq.reading.logs import last_error, tail
from workers.endings import Ending, Exit
from workers.launch import Launch
from workers.running import Runner

# What a rank says when it is another that died.
_BYSTANDER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exit|ncclRemoteError|DistNetworkError"
    r"|DistStoreError|Watchdog caught collective|Timed out waiting \d+ms|connectFullMesh failed|Failed to recv"
)
_PRECEDENCE = (
    (Ending.STOPPED, Ending.RESTART),
    (Ending.SIGNALLED, Ending.RUNNER_DIED, Ending.SUPERSEDED, Ending.CARD_LOST, Ending.DISK_LOST),
    (Ending.HOST_UNFIT,),
    (Ending.NOT_STARTED,),
    (Ending.TIMED_OUT, Ending.QUIET),
)


class Ranks:
    """A job that is no group has one."""

    def __init__(self, launches: Sequence[Launch], on_failure: Callable[[], None]) -> None:
        self._runners = [Runner(launch) for launch in launches]
        self._on_failure = on_failure
        self._exits: list[Exit] = []

    def stop(self) -> None:
        for runner in self._runners:
            runner.stop()

    def pids(self) -> list[int]:
        """Those of the runners, from which all of the job's processes descend."""
        return [runner.pid for runner in self._runners if runner.pid]

    def wait(self) -> list[Exit]:
        """Every rank's end, in the order in which they came."""
        threads = [threading.Thread(target=self._watch, args=[runner], name="rank") for runner in self._runners[1:]]
        for thread in threads:
            thread.start()
        self._watch(self._runners[0])
        for thread in threads:
            thread.join()
        return self._exits

    def _watch(self, runner: Runner) -> None:
        ended = replace(runner.wait(), rank=runner.launch.rank)
        self._exits.append(ended)
        if ended.is_failure:
            self._on_failure()


def decisive(exits: Sequence[Exit], attempt: AttemptDir) -> Exit:
    """The end that stands for the job, with the time of the longest."""
    if len(exits) == 1:
        return exits[0]
    chosen = next((each for endings in _PRECEDENCE for each in exits if each.ending in endings), None)
    failed = [each for each in exits if each.ending is Ending.EXITED and each.code]
    halted = [each for each in exits if each.ending is Ending.HALTED]
    # A rank that raised may still be unloading torch when another has noticed, exited, and had it stopped.
    suspects = (each for each in (*failed, *halted) if _is_own_fault(each, attempt))
    chosen = chosen or next(suspects, None) or next(iter([*failed, *halted]), exits[0])
    return replace(chosen, seconds=max(each.seconds for each in exits))


def _is_own_fault(ended: Exit, attempt: AttemptDir) -> bool:
    log = attempt.rank_log(ended.rank)
    if said := last_error(log):
        return not _BYSTANDER.search(said)
    return ended.ending is Ending.EXITED and not _BYSTANDER.search(tail(log, 40))
