"""The variables of a submitter's shell: which say nothing about a job, and which a project's file asks for."""

from __future__ import annotations

import re

# These describe the terminal, the login or the allocation, and differ from one to the next.
VOLATILE = re.compile(
    r"""_|OLDPWD|PWD|SHLVL|PS[0-4]|PROMPT_COMMAND|COLUMNS|LINES|HIST(FILE|SIZE|FILESIZE|CONTROL)|LS_COLORS|MOTD_SHOWN
      | TERM|TERMCAP|TERM_\w+|COLORTERM|COLORFGBG|TMUX\w*|STY|WINDOW|WINDOWID|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY
      | (SSH|DBUS|GPG|GNOME|KONSOLE|KITTY|ITERM|LC_TERMINAL|ALACRITTY|WEZTERM|ZELLIJ|WT|VSCODE|DIRENV|STARSHIP)(_\w+)?
      | XDG_(SESSION_\w+|RUNTIME_DIR|SEAT|VTNR)|SESSION_MANAGER|KRB5CCNAME|GIT_ASKPASS|BROWSER|WSL_INTEROP|JPY_\w+
      | INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|MAKEFLAGS|MAKELEVEL|MFLAGS|MAKE_TERM(OUT|ERR)|TMPDIR
      | (SLURM|SLURMD|SRUN)_(?!ARRAY_TASK_ID)\w+|LABQ_\w+|CELERY_\w+""",
    re.VERBOSE,
)
_IN_PYTHON = re.compile(rb"""(?:environ\[|environ\.(?:get|setdefault)\(|getenv\()\s*["'](\w+)["'](?!\]\s*=[^=])""")
_IN_SCRIPT = re.compile(rb"\$\{?(?:(?:oc\.)?env:)?(\w+)")  # also OmegaConf's
_ASKING = {".py": _IN_PYTHON, **dict.fromkeys((".sh", ".bash", ".yaml", ".yml"), _IN_SCRIPT)}
MAY_ASK = tuple(_ASKING)


def asked_for(suffix: str, text: bytes) -> frozenset[str]:
    """The variables that such a file reads by name."""
    return frozenset(name for name in map(bytes.decode, _ASKING[suffix].findall(text)) if not VOLATILE.fullmatch(name))
