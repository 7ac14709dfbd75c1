#!/usr/bin/env bash
# Make .tools/peers, where `python -m benchmarks peers` runs labq and the runners that it is compared with. It is an
# environment as a user has one: no editable install and no test tools. The benchmark puts labq's wheel into it.
source "$(dirname "$0")/common.sh"

peers=$TOOLS/peers
install() { "$peers/bin/python" -m pip install --quiet --constraint constraints.txt "$@"; }

if compgen -G "$peers/lib/*/site-packages/venv.pth" >/dev/null; then rm -rf "$peers"; fi # one that sees .venv
[ -x "$peers/bin/python" ] || "$VENV/bin/python" -m venv "$peers"
say "installing labq's dependencies and transformers into .tools/peers with pip; this can take a few minutes"
install '.[torch]' 'transformers[torch]' || die "pip failed. Mend what it names above, and run make peers again."
for package in distributed ray hyperqueue; do
    say "installing $package into .tools/peers with pip"
    install "$package" || say "going on without $package"
done

if ! has parallel; then
    if can_use_apt; then apt_update && apt_install parallel; else say "GNU parallel is missing; install it by hand"; fi
fi
