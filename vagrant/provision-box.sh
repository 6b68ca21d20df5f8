#!/usr/bin/env bash
# Turns a stock Vagrant box named head or compute into that node. For throwaway machines only.
# Usage: provision-box.sh HEAD_ADDRESS COMPUTE_ADDRESS
set -euo pipefail
cd "$(dirname "$0")"

printf '127.0.0.1 localhost\n%s head\n%s compute\n' "$1" "$2" >/etc/hosts
if command -v apt-get >/dev/null; then
    mapfile -t packages < <(grep -hE '^[a-z]' packages/{node,desktop}.txt)
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
        "${packages[@]}" /opt/dist/*.deb
else
    mapfile -t packages < <(grep -E '^[a-z]' packages/rhel.txt)
    dnf -qy install epel-release
    dnf -qy --enablerepo=crb install "${packages[@]}" /opt/dist/*.rpm
    systemctl disable --now firewalld || true
fi

# Both machines need the same key, and it is no secret.
printf 'not secret %.0s' {1..9} | install -o munge -m 400 /dev/stdin /etc/munge/munge.key
systemctl restart munge
HEAD=head COMPUTE=compute ./provision.sh

if [[ $(hostname -s) == compute ]]; then
    echo 'exempt_users = ["vagrant"]' >/etc/security/pam_nrao_job.toml
    nrao-job enable
fi
