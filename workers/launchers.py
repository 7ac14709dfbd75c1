"""Accelerate's and DeepSpeed's launchers, which ignore MASTER_PORT and take a port only as an option."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from labq.model.outcome import Notice

# Only where a program stands, since `deepspeed` is also a common value of a script's options.
_COMMAND = (
    r"\s*(?:(?:\w+=\S*|env|exec|nohup|time|(?:uv|poetry|pixi|pdm) run)\s+)*(?:[^\s;&|]*/)?(?:python[\d.]* (?:-u )?-m )?"
    r"(?:accelerate(?: +|-|\.commands\.)launch|(?P<deepspeed>deepspeed(?:\.launcher\.runner)?))(?=\s)"
)
_AT_START = re.compile(rf"^{_COMMAND}")
_IN_SHELL = re.compile(rf"(?:^|[;&|]|(?<!\\)\n){_COMMAND}")
_ACROSS_HOSTS = re.compile(r"--(machine[_-]rank|main[_-]process[_-]ip|node_rank)\b")  # all must agree on the port
_CHOOSES_CARDS = re.compile(r"\s(--num_gpus|--num_accelerators|--include|--exclude)\b")


def has_launcher(argv: Sequence[str]) -> bool:
    return with_port(argv, "0") != list(argv)


def with_port(argv: Sequence[str], port: str) -> list[str]:
    """The port comes first among the launcher's options, so one that the user gave comes later, and wins."""

    def add(match: re.Match[str]) -> str:
        return f"{match[0]} {'--master_port' if match['deepspeed'] else '--main_process_port'} {shlex.quote(port)}"

    line = " ".join(argv)
    if not ("accelerate" in line or "deepspeed" in line) or _ACROSS_HOSTS.search(line):
        return list(argv)
    if _is_shell_line(argv):
        return [*argv[:2], _IN_SHELL.sub(add, argv[2]), *argv[3:]]
    return shlex.split(_AT_START.sub(add, shlex.join(argv)))


def strays(argv: Sequence[str], indexes: list[int]) -> list[Notice]:
    """Told which cards to use, or how many, DeepSpeed drops CUDA_VISIBLE_DEVICES and counts from the host's first."""
    match = _IN_SHELL.search(argv[2]) if _is_shell_line(argv) else _AT_START.search(shlex.join(argv))
    if not match or not match["deepspeed"]:
        return []
    option = _CHOOSES_CARDS.search(match.string[match.end() :].partition(".py")[0])
    if not option or not indexes or (option[1].startswith("--num") and indexes == list(range(len(indexes)))):
        return []
    text = f"With {option[1]}, DeepSpeed ignores the cards that were booked. Take it out, and set `resources.gpus`."
    return [Notice("other_cards", text)]


def _is_shell_line(argv: Sequence[str]) -> bool:
    return len(argv) > 2 and os.path.basename(argv[0]) in ("sh", "bash", "dash", "zsh") and argv[1] in ("-c", "-lc")
