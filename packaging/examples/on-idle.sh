#!/bin/sh
# Mails the owner of an idle reservation and makes it preemptable, and undoes that when it is active.
# It runs as root on the job's node. In /etc/security/pam_nrao_job.toml:
#
#     idle_after = "2h"
#     idle_command = "/usr/local/sbin/on-idle.sh"
#
# Slurm cannot change a running job's QOS, so this lowers its priority, which counts where its QOS has
# PreemptMode=WITHIN. There any job can preempt one of lower priority. So give reservations a partition
# and a QOS of their own, and their high priority from the start, with this in PrologSlurmctld:
#
#     [ "$SLURM_JOB_PARTITION" != interactive ] ||
#         /usr/bin/scontrol update JobId="$SLURM_JOB_ID" Priority=4000000000 || true
#
# Set `partition` below to its name. A batch job there gets that priority too, and keeps it when idle.
#
# An HTCondor pool can look at NraoIdle in its PREEMPTION_REQUIREMENTS, and its schedds must let this
# node's root edit jobs.
set -e
partition=interactive
event=$1 scheduler=$2 job=$3 user=$4 kind=$5
[ "$kind" = reservation ] || exit 0

if [ "$event" = idle ]; then
    priority=1 is_idle=true
else
    priority=4000000000 is_idle=false
fi
if [ "$scheduler" = slurm ]; then
    # Any job can call itself a reservation, and must not gain their priority by that.
    [ "$(squeue -h --all -j "$job" -o %P)" = "$partition" ] || exit 0
    scontrol update JobId="$job" Priority=$priority
else
    # An id is unique only on its own schedd, which the global id starts with.
    global=$(condor_status -direct "$(head -n 1 "$(condor_config_val STARTD_ADDRESS_FILE)")" \
        -constraint "JobId == \"$job\" && splitUserName(RemoteOwner)[0] == \"$user\"" -af GlobalJobId)
    # The owner can edit that id, so validate its characters, and constrain the edit by Owner.
    case $global in '' | *[!A-Za-z0-9@._#-]*) echo "job $job has no plain global id" >&2 && exit 1 ;; esac
    # By its address, since condor_qedit takes no name that lacks a domain.
    schedd=$(condor_status -schedd -constraint "Name == \"${global%%#*}\"" -af MyAddress)
    condor_qedit -name "${schedd:?}" \
        -constraint "GlobalJobId == \"$global\" && Owner == \"$user\"" NraoIdle $is_idle
fi

[ "$event" = idle ] || exit 0
/usr/sbin/sendmail -i -- "$user" <<MAIL
Subject: Your reservation on $(hostname) is idle

Nothing has run in reservation $job for a while, so other jobs may now take its place.
Use it to keep it, or end it with: nrao-job release $job
MAIL
