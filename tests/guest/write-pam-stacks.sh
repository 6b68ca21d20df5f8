#!/bin/bash
# Writes the benchmark's PAM stacks: four of single modules, and four variants of sshd's. One sshd
# serves all, and gives each variant to the users whose names begin with its name.
set -eu

cd /etc/pam.d
# By default pam_slurm_adopt would admit after a failure too.
peer='account required pam_slurm_adopt.so service=* action_adopt_failure=deny action_generic_failure=deny'
printf '%s required pam_permit.so\n' account session >empty
printf '%s required pam_nrao_job.so service=*\n' account session >ours
printf '%s\n' "$peer" 'session required pam_permit.so' >peer
printf '%s required /opt/baseline/pam_minimal.so\n' account session >minimal
mkdir -p /sys/fs/cgroup/bench

grep -v nrao sshd >stock
cat stock minimal >baseline
# Only the account hook starts the cgroup migration warm-up.
sed '/^account.*pam_nrao_job/d; s/pam_nrao_job.so$/& service=*/' sshd >cold
grep -v pam_systemd common-session >bare
sed "s/common-session$/bare/; \$a $peer" stock >adopt
printf 'Match User %s*\nPAMServiceName %s\n' stock stock baseline baseline adopt adopt cold cold \
    >/etc/ssh/sshd_config.d/zz.conf
systemctl reload ssh
