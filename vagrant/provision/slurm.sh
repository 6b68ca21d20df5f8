#!/usr/bin/env bash
# A Slurm cluster of this one node, or of the hosts HEAD and COMPUTE. Parameters that tests vary
# go in /etc/slurm/site.conf.
set -euo pipefail

# The lab may have copied another release to /opt/slurm.
if [[ -d /opt/slurm ]]; then
    ln -sf /opt/slurm/bin/* /usr/bin/
    ln -sf /opt/slurm/sbin/* /usr/sbin/
fi

host=$(hostname -s)
head=${HEAD:-$host}
compute=${COMPUTE:-$host}
id slurm &>/dev/null || useradd --system slurm
install -d -o slurm /var/lib/slurm/slurmctld /var/log/slurm
install -d /var/lib/slurm/slurmd
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=lab
SlurmctldHost=$head
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdLogFile=/var/log/slurm/slurmd.log
MailProg=/bin/true
MpiDefault=none

ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup,task/affinity
JobAcctGatherType=jobacct_gather/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
DefMemPerNode=100
GresTypes=gpu
KillWait=5
ReturnToService=2

# Overstated memory and shared CPUs fit the benchmark's many jobs on a small guest.
SlurmdParameters=config_overrides
NodeName=$compute CPUs=$(nproc) RealMemory=32000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES OverSubscribe=FORCE:300

Include site.conf
CONF
echo "# defaults" >/etc/slurm/site.conf

cat >/etc/slurm/cgroup.conf <<CONF
ConstrainCores=yes
ConstrainDevices=yes
ConstrainRAMSpace=yes
ConstrainSwapSpace=yes
CONF
echo 'Name=gpu File=/dev/nvidia[0-1]' >/etc/slurm/gres.conf

units=(munge)
[[ $host != "$head" ]] || units+=(slurmctld)
[[ $host != "$compute" ]] || units+=(slurmd)
# Each SysV script would cause two more daemon reloads, which take seconds in an emulated guest.
SYSTEMCTL_SKIP_SYSV=1 systemctl enable --quiet --now "${units[@]}"
