#!/usr/bin/env bash
# See to it that a Redis or Valkey server, 6.0.6 or later, is on PATH or in .venv/bin. No service is started.
# shellcheck disable=SC2317 # its functions are called through a variable
source "$(dirname "$0")/common.sh"
PATH=$VENV/bin:$PATH

# Debian's redis-server package is a system service and a link to this program, which redis-tools holds.
# It acts as the server when called by that name.
DEBIAN_PROGRAM=usr/bin/redis-check-rdb

is_recent() {
    [[ $1 =~ ([0-9]+)\.([0-9]+)\.([0-9]+) ]] &&
        ((BASH_REMATCH[1] * 10000 + BASH_REMATCH[2] * 100 + BASH_REMATCH[3] >= 60006))
}
works() { is_recent "$("$1" --version 2>/dev/null)"; }

apt_has_recent() { is_recent "$(LC_ALL=C apt-cache policy redis-tools | grep Candidate:)"; }

from_valkey() {
    works valkey-server || return
    if has redis-server; then expose redis-server "$(command -v valkey-server)"; fi # to hide the old one
}

from_apt() {
    can_use_apt && apt_update && apt_has_recent && apt_install redis-tools || return
    say "linking /usr/local/bin/redis-server to /$DEBIAN_PROGRAM"
    ln -s "/$DEBIAN_PROGRAM" "$VENV/bin/redis-server"
    as_root ln -s "/$DEBIAN_PROGRAM" /usr/local/bin/redis-server || true
    works redis-server
}

from_homebrew() {
    has brew || return
    say "installing with Homebrew: redis"
    brew install redis && expose redis-server "$(brew --prefix redis)/bin/redis-server" && works redis-server
}

without_root() { # as `labq doctor --install-redis` does
    say "getting Redis without root, into $TOOLS/redis"
    "$VENV/bin/python" -m broker.redis_program "$TOOLS/redis" && expose redis-server "$TOOLS/redis/bin/redis-server"
}

if works redis-server; then exit; fi
for way in from_valkey from_apt from_homebrew without_root; do
    rm -f "$VENV/bin/redis-server"
    hash -r
    if $way; then exit; fi
done
rm -f "$VENV/bin/redis-server"
die "labq needs redis-server or valkey-server 6.0.6 or later, and neither apt, Homebrew nor conda could supply one." \
    "Put one on PATH, or install micromamba, mamba or conda (none needs root), and run make again."
