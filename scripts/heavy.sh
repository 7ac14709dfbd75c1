#!/usr/bin/env bash
# Install what only the heavy tests need: pdflatex, Chromium, OpenMP, PyBullet, bindfs, sshd, and other Pythons.
source "$(dirname "$0")/common.sh"
PATH=$VENV/bin:$PATH

has_latex() { has pdflatex && kpsewhich booktabs.sty >/dev/null; }

has_old_python() {
    local python
    # Each is run, since pyenv puts a python3.8 on PATH that fails unless that version is selected.
    for python in "${LABQ_TEST_OLD_PYTHON:-}" python3.8 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.8*/bin/python; do
        "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 8))' 2>/dev/null && return
    done
    return 1
}

if ! has_latex; then
    can_use_apt || die "the heavy tests need pdflatex with booktabs. Install TeX Live (on Debian and Ubuntu:" \
        "sudo apt-get install texlive-latex-base texlive-latex-recommended), or use make test."
    apt_update
    apt_install texlive-latex-base texlive-latex-recommended
fi

if ! has chromium || ! has chromedriver; then
    can_use_apt || die "the heavy tests need chromium and chromedriver on PATH. Install them (on Debian:" \
        "sudo apt-get install chromium chromium-driver), or use make test."
    apt_update
    apt_install chromium chromium-driver fonts-dejavu-core
fi

if ! has_old_python; then
    conda_install "$TOOLS/python3.8" python=3.8 || die "the heavy tests need Python 3.8. Set LABQ_TEST_OLD_PYTHON" \
        "to one, or install micromamba, mamba or conda so that it can be fetched, or use make test."
    expose python3.8 "$TOOLS/python3.8/bin/python"
fi

# The oldest and the newest that labq itself is installed on.
for version in 3.10 3.14; do
    "python$version" -c 'import ensurepip' 2>/dev/null && continue
    conda_install "$TOOLS/python$version" "python=$version" || die "the heavy tests need python$version on PATH." \
        "Install it, or micromamba, mamba or conda so that it can be fetched, or use make test."
    expose "python$version" "$TOOLS/python$version/bin/python"
done

if ! python -c 'import ctypes; ctypes.CDLL("libomp.so.5")' 2>/dev/null; then
    can_use_apt || die "the heavy tests need LLVM's OpenMP library. Install it (on Debian and Ubuntu:" \
        "sudo apt-get install libomp5), or use make test."
    apt_update
    apt_install libomp5
fi

if ! has systemd-analyze && can_use_apt; then
    apt_update
    apt_install systemd
fi

if ! has docker-compose; then
    conda_install "$TOOLS/compose" docker-compose || die "the heavy tests need docker-compose on PATH, though no" \
        "Docker engine. Install it, or micromamba, mamba or conda so that it can be fetched, or use make test."
    expose docker-compose "$TOOLS/compose/bin/docker-compose"
fi

if ! has ip && can_use_apt; then
    apt_update
    apt_install iproute2
fi

if { ! has ssh || ! PATH=$PATH:/usr/sbin has sshd || ! has tcsh || ! has fish; } && can_use_apt; then
    apt_update
    # The tests start sshd for one connection at a time. The package's own service would listen on every interface.
    if ! PATH=$PATH:/usr/sbin has sshd; then
        as_root mkdir -p /etc/ssh
        as_root touch /etc/ssh/sshd_not_to_be_run
    fi
    apt_install openssh-client openssh-server openssl tcsh fish
fi

if ! has bindfs && can_use_apt; then
    apt_update
    apt_install bindfs
fi

python -m pip install --quiet --constraint constraints.txt --editable '.[heavy]' ||
    die "the heavy tests need the packages of the extra named heavy. Mend what pip names above, or use make test."
