#!/usr/bin/env bash
# Two character devices as stub GPUs. They have no driver: an open that the cgroup allows fails with
# ENXIO, and one that it denies fails with EPERM.
set -euo pipefail

cat >/etc/tmpfiles.d/stub-gpus.conf <<CONF
c /dev/nvidia0 0666 root root - 195:0
c /dev/nvidia1 0666 root root - 195:1
CONF
systemd-tmpfiles --create stub-gpus.conf
