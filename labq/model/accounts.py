"""What a Unix account may not reach, and the commands with which its owner can open that."""

from __future__ import annotations

import grp
import os
import pwd
import shlex
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ACL = "system.posix_acl_access"
_GROUP = "GROUP"

_Step = Sequence[str | Path]


@dataclass(frozen=True)
class Account:
    uid: int
    name: str
    groups: list[int]

    @classmethod
    def of(cls, uid: int) -> Account:
        """As this host knows it. A container's uid may have no name."""
        name, groups = f"uid {uid}", []
        with suppress(KeyError):
            user = pwd.getpwuid(uid)
            name, groups = user.pw_name, os.getgrouplist(user.pw_name, user.pw_gid)
        return cls(uid, name, [os.getgid(), *os.getgroups()] if uid == os.getuid() else groups)

    def may(self, path: Path, need: int) -> bool:
        """`need` is as for `os.access`. What cannot be told from here, as with an ACL, counts as allowed."""
        try:
            info = path.stat()
        except OSError:
            return True
        if self.uid == os.getuid():
            return os.access(path, need)
        shift = 6 if info.st_uid == self.uid else 3 if info.st_gid in self.groups else 0
        if self.uid == 0 or info.st_mode >> shift & need == need:
            return True
        with suppress(OSError, AttributeError):
            return bool(os.getxattr(path, _ACL))
        return False

    def closed_above(self, path: Path) -> list[Path]:
        """The folders above a path that it may not pass. Those that we cannot see behind a closed one count too."""
        closed: list[Path] = []
        for folder in reversed(Path(os.path.realpath(path.parent), path.name).parents):
            if not self.may(folder, os.X_OK) or (closed and _is_hidden(folder)):
                closed.append(folder)
        return closed

    def is_kept_from(self, path: Path, need: int = os.R_OK) -> bool:
        """Whether permissions keep it from a path, or from where that leads."""
        real = Path(os.path.realpath(path))
        need |= os.X_OK if os.path.isdir(real) else 0
        return bool(self.closed_above(path) or self.closed_above(real)) or not self.may(real, need)

    def to_read(self, paths: Iterable[Path]) -> str:
        """The remedy that lets it read these files and folders."""
        real = list(dict.fromkeys(Path(os.path.realpath(path)) for path in paths))
        return self._remedy(real, [["chgrp", "-R", _GROUP, *real], ["chmod", "-R", "g+rX", *real]])

    def to_run(self, python: Path) -> str:
        """The remedy that lets it run an interpreter: its environment, and the one that this was made from."""
        both = [Path(os.path.realpath(python.parent), python.name), Path(os.path.realpath(python))]
        closed = [each for each in both if self.closed_above(each) or not self.may(each, os.X_OK)]
        return self.to_read(map(_environment_of, closed or both))

    def to_work_in(self, output: Path, run: Path | None = None) -> str:
        """The remedy that makes an output root a group's folder, with a run that is in it already."""
        output = Path(os.path.realpath(output))
        steps: list[_Step] = [["mkdir", "-p", output]]
        if run:
            setgid = ["find", str(run), "-type", "d", "-exec", "chmod", "g+s", "{}", "+"]
            steps = [["chgrp", "-R", _GROUP, run], setgid, ["chmod", "-R", "g+rwX", run]]
        return self._remedy([output], [*steps, ["chgrp", _GROUP, output], ["chmod", "g+rwxs", output]])

    def _remedy(self, paths: list[Path], steps: list[_Step]) -> str:
        """The way there is opened last, so that no job starts on what is half open."""
        if way := list(dict.fromkeys(folder for path in paths for folder in self.closed_above(path))):
            steps = [*steps, ["chgrp", _GROUP, *way], ["chmod", "g+x", *way]]
        info = next(filter(os.path.exists, (*way[:1], paths[0], *paths[0].parents))).stat()
        owner = Account.of(info.st_uid)
        theirs = owner.groups if owner.uid else self.groups  # root may give a file to any group
        common = [gid for gid in (info.st_gid, *self.groups) if gid in self.groups and gid in theirs]
        group = _group_name(common[0]) if common else _GROUP
        command = " && ".join(shlex.join(group if word == _GROUP else str(word) for word in step) for step in steps)
        first = "" if common else f", once {owner.name} and {self.name} have a {_GROUP} in common"
        return f"as {owner.name}, run `{command}`{first}"


def _environment_of(python: Path) -> Path:
    """A home has a bin/ too, and is not to be opened whole."""
    top = python.parent.parent
    is_home = top.name == ".local" or any(Path(user.pw_dir) == top for user in pwd.getpwall())
    return top if python.parent.name == "bin" and not is_home else python


def _is_hidden(path: Path) -> bool:
    try:
        return not stat.S_ISDIR(path.stat().st_mode)
    except OSError as error:
        return isinstance(error, PermissionError)


def _group_name(gid: int) -> str:
    with suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)
