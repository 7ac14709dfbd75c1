# shellcheck shell=bash
# Shared by the set-up scripts. They keep to bash 3.2, which is what macOS has.
set -euo pipefail
cd -P "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=$PWD/.venv
TOOLS=$PWD/.tools

say() { echo "setup: $*" >&2; }
die() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null; }

mkdir -p "$TOOLS"
if has flock; then # two makes at once take turns
    exec 9>"$TOOLS/lock"
    flock 9
fi

can_use_apt() { has apt-get && { [ "$(id -u)" = 0 ] || sudo -n true 2>/dev/null; }; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi
}

# One stale repository fails the whole update, though the others serve what we need.
apt_update() { as_root apt-get -qq update || true; }

apt_install() {
    say "installing with apt: $*"
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=120 install --no-install-recommends "$@" >/dev/null
}

# conda_install FOLDER SPEC...
conda_install() {
    local conda
    # Set up for a shell, these are functions and not on PATH; the variables then name the programs.
    for conda in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
        has "$conda" || continue
        say "installing ${*:2} from conda-forge into $1, with $conda"
        rm -rf "$1"
        "$conda" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}" && return
    done
    return 1
}

# expose NAME COMMAND...: make .venv/bin/NAME run the command. A link would not do: Python would take .venv for its own.
expose() {
    local path=$VENV/bin/$1
    shift
    printf '#!%s\nexec%s "$@"\n' "$BASH" "$(printf ' %q' "$@")" >"$path.partial"
    chmod +x "$path.partial"
    mv -f "$path.partial" "$path"
}
