#!/bin/sh
# Replaces every external program, through a symlink with that program's name. Logs the call, and
# then runs the shell code that the test has set as the response.
name=${0##*/}
(IFS='	'; printf '%s\t%s\n' "$name" "$*") >>"$SANDBOX/calls"
/bin/cat >"$SANDBOX/stdin/$name"
# shellcheck source=/dev/null
. "$SANDBOX/responses/$name"
