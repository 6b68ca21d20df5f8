#!/bin/bash
# Times commands, interleaved. Prints "NAME microseconds" lines.
# Usage: time-commands.sh ROUNDS NAME=COMMAND...
set -eu

for ((round = 0; round < $1; round++)); do
    for pair in "${@:2}"; do
        start=${EPOCHREALTIME/./}
        eval "${pair#*=}" </dev/null >/dev/null
        echo "${pair%%=*} $((${EPOCHREALTIME/./} - start))"
    done
done
