#!/bin/bash
# Prints, as NAME=value lines, what the calling login is confined to.
echo "pid=$$"
echo "cgroups=$(paste -sd' ' /proc/$$/cgroup)"
echo "cpus=$(sed -n 's/^Cpus_allowed_list:\t//p' /proc/$$/status)"
echo "oom_score_adj=$(</proc/$$/oom_score_adj)"
gpus=()
for gpu in /dev/nvidia[0-9]; do
    # Opening a stub GPU always fails, but the device cgroup is checked before the driver lookup.
    [[ $({ : <"$gpu"; } 2>&1) == *"not permitted"* ]] || gpus+=("$gpu")
done
echo "gpus=${gpus[*]}"
echo "runtime_dir_owner=$(stat -c %U "${XDG_RUNTIME_DIR:-/nonexistent}" 2>&1)"
env
