#!/bin/bash
# Runs the undo commands of the previous scenario, even if it failed part way.
set -eu

is_enabled() {
    local changes
    changes=$(nrao-job enable --dry-run) && [[ -z $changes && ! -e /run/nrao-job/retire ]] &&
        [[ -L /etc/systemd/system/sockets.target.wants/nrao-session-helper.socket ]] &&
        ! systemctl is-active nrao-session-helper{.service,.socket,-query.socket} | grep -qvx active
}

if [[ -s /run/undo ]]; then
    tac /run/undo | bash || true
    rm /run/undo
    systemctl reset-failed
    # `enable` reloads systemd, which takes seconds in an emulated guest.
    is_enabled || nrao-job enable >/dev/null
fi
