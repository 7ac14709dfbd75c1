#!/usr/bin/env bash
# Install Slurm if it is missing, and run a command in a network of its own, since Slurm listens on every interface.
source "$(dirname "$0")/common.sh"
PATH=$PATH:/usr/sbin

[ "$(id -u)" = 0 ] || die "slurmd and a network namespace need root. Use sudo make test-slurm."
if ! has slurmd || ! has slurmdbd || ! has mariadbd || ! has my_print_defaults || ! has munged || ! has ip; then
    can_use_apt || die "this needs slurmctld, slurmd, slurmdbd, mariadbd, my_print_defaults, munged and ip on PATH."
    apt_update
    apt_install slurm-wlm slurmdbd mariadb-server-core mariadb-client-core munge iproute2
fi

# Slurm resolves no name on a host whose only address is 127.0.0.1.
exec unshare --net sh -c 'ip link set lo up && ip address add 10.77.0.1/32 dev lo && exec "$@"' sh "$@"
