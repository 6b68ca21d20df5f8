#!/bin/bash
# Times the PAM stacks of write-pam-stacks.sh, interleaved, each run in a new process as under sshd.
# Prints "STACK microseconds" lines. Usage: time-stacks.sh ROUNDS USER admit|refuse STACK...
set -eu

rounds=$1 user=$2 expected=$3

for ((round = 0; round < rounds; round++)); do
    for stack in "${@:4}"; do
        # Logins are rarely back to back, and the kernel makes a cgroup move that follows
        # another one closely much cheaper.
        sleep 0.1
        outcome=admit
        start=${EPOCHREALTIME/./}
        if [[ $stack == move ]]; then
            echo $$ >/sys/fs/cgroup/bench/cgroup.procs
        else
            pamtester "$stack" "$user" acct_mgmt open_session &>/dev/null || outcome=refuse
        fi
        end=${EPOCHREALTIME/./}
        if [[ $stack != empty && $outcome != "$expected" ]]; then
            echo "$stack did not $expected $user" >&2
            exit 1
        fi
        echo "$stack $((end - start))"
    done
done
