#!/usr/bin/env bash
# A test account, and an sshd that offers every login method. For throwaway nodes only.
set -euo pipefail

../add-user.sh alice
# A desktop should open the same terminal whatever else is installed.
terminal=/usr/bin/xfce4-terminal.wrapper
[[ ! -e $terminal ]] || update-alternatives --quiet --set x-terminal-emulator $terminal

cat >/etc/ssh/sshd_config.d/00-lab.conf <<CONF
PasswordAuthentication yes
ChallengeResponseAuthentication yes
MaxStartups 100
CONF
systemctl reload sshd
