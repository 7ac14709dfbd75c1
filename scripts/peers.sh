#!/usr/bin/env bash
# Install what `make bench` compares labq with. Ray, Dask and HyperQueue go into .tools/peers, an environment that also
# sees .venv's packages, so that they use the same torch and change none of its versions.
source "$(dirname "$0")/common.sh"

peers=$TOOLS/peers
packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

[ -x "$peers/bin/python" ] || "$VENV/bin/python" -m venv "$peers"
packages_of "$VENV" >"$(packages_of "$peers")/venv.pth"
for package in ray distributed hyperqueue; do
    say "installing $package into .tools/peers with pip"
    "$peers/bin/python" -m pip install --quiet --constraint constraints.txt "$package" || say "going on without $package"
done

if ! has parallel; then
    if can_use_apt; then apt_update && apt_install parallel; else say "GNU parallel is missing; install it by hand"; fi
fi
