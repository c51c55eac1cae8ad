#!/bin/sh
# Two hosts in private network namespaces, joined by a veth pair, which end with the command.
# On one host Open MPI maps a window's memory, whatever its transports are.
#
#     two_hosts.sh near COMMAND...     make them, and run the command on the first
#     two_hosts.sh both COMMAND...     make them, and run it on each, as ranks 0 and 1
#     two_hosts.sh 10.0.0.2 WORDS...   in place of ssh, from the first
set -eu
mode=$1
shift
case $mode in
near | both)
    exec unshare --map-root-user --net --mount "$0" "inside-$mode" "$@"
    ;;
inside-*)
    mount -t tmpfs none /run
    ip netns add far
    ip link add v0 mtu 65535 type veth peer name v0 mtu 65535 netns far
    printf 'addr add 10.0.0.1/24 dev v0\nlink set v0 up\nlink set lo up\n' | ip -batch -
    printf 'addr add 10.0.0.2/24 dev v0\nlink set v0 up\nlink set lo up\n' | ip -n far -batch -
    if [ "$mode" = inside-both ]; then
        export WORLD_SIZE=2 MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 RANK=0
        RANK=1 ip netns exec far "$@" &
    fi
    exec "$@"
    ;;
*)
    exec ip netns exec far unshare --uts sh -c "hostname far; $*"
    ;;
esac
