#!/bin/sh
# Drains this node when `nrao-job doctor` has a serious finding. In slurm.conf:
#
#     HealthCheckProgram=/usr/local/sbin/health-check.sh
#     HealthCheckInterval=300
#
# It never resumes a node or replaces a reason, since an admin may have drained it.
PATH=$PATH:/usr/local/bin:/usr/bin:/bin

report=$(timeout 45 nrao-job doctor 2>&1)
# A doctor that is missing or hangs is no sign of health.
case $? in 0 | 3) exit 0 ;; esac
node=${SLURMD_NODENAME:-$(hostname -s)}
[ -z "$(sinfo -h --all -n "$node" -t drain,down -o %N)" ] || exit 0
reason=$(printf '%s\n' "$report" | head -n 1 | cut -c 1-200)
exec scontrol update NodeName="$node" State=DRAIN Reason="nrao-job: $reason"
