#!/bin/bash
# Run in a login. Prints the microseconds until each of ROUNDS new scopes is migrated to the job.
# Usage: time-scope-migration.sh ROUNDS
set -eu

if [[ $1 == in-scope ]]; then
    start=${EPOCHREALTIME/./}
    while [[ $(</proc/self/cgroup) == *user.slice* ]]; do sleep 0.01; done
    echo migration $((${EPOCHREALTIME/./} - start))
else
    for ((round = 0; round < $1; round++)); do
        sleep 0.2
        systemd-run --user --quiet --scope "$0" in-scope
    done
fi
