#!/usr/bin/env bash
# Make .venv, or bring it up to date if pyproject.toml or constraints.txt has changed.
source "$(dirname "$0")/common.sh"

stamp=$VENV/.installed       # the checkout's path, then a checksum of what was asked for
unfinished=$VENV/.unfinished # pip, when killed, can leave half a package that it later takes for a whole one

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; }

find_python() {
    local python
    if [ -n "${PYTHON:-}" ]; then set -- "$PYTHON"; else set -- python3 python3.{14,13,12,11,10} python; fi
    for python; do
        # An activated .venv is about to be replaced, so ask for the interpreter behind it.
        is_recent "$python" && "$python" -c 'import os, sys; print(os.path.realpath(sys.executable))' && return
    done
    die "labq needs Python 3.10 or later, and $1 is $("$1" --version 2>/dev/null || echo missing or too old)." \
        "Install a newer one, and name it: make PYTHON=/path/to/python3.12 ..."
}

create() {
    local python
    python=$(find_python)
    "$python" -c 'import venv, ensurepip' 2>/dev/null ||
        die "$python cannot make a virtual environment, as it lacks venv or ensurepip." \
            "On Debian and Ubuntu: sudo apt-get install $(basename "$python")-venv." \
            "Or name another, such as conda's: make PYTHON=/path/to/python ..."
    say "making .venv with $python"
    rm -rf "$VENV"
    mkdir "$VENV"
    touch "$unfinished"
    "$python" -m venv "$VENV"
}

is_usable() {
    [ ! -e "$unfinished" ] && is_recent "$VENV/bin/python" &&
        { [ ! -e "$stamp" ] || [ "$(head -n 1 "$stamp")" = "$PWD" ]; } # its scripts hold absolute paths
}

wanted=$(echo "$PWD" && cat pyproject.toml constraints.txt | cksum)
if is_usable && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then exit; fi
if ! is_usable || ! "$VENV/bin/python" -m pip --version >/dev/null 2>&1; then create; fi

say "installing labq, PyTorch and the test tools into .venv with pip; this can take a few minutes"
trap 'exit 130' INT # pip answers Ctrl-C with an ordinary failure
touch "$unfinished"
status=0
"$VENV/bin/python" -m pip install --quiet --constraint constraints.txt --editable '.[dev]' || status=$?
if [ $status -lt 128 ]; then rm "$unfinished"; fi
[ $status = 0 ] || die "pip failed. Mend what it names above, and run make again."
echo "$wanted" >"$stamp"
