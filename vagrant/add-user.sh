#!/usr/bin/env bash
# Adds a test account with root's ssh key and publicly known passwords. For throwaway nodes only.
# Usage: add-user.sh NAME
set -euo pipefail

user=$1
id "$user" &>/dev/null || useradd --create-home --shell /bin/bash "$user"
echo "$user:lab-password" | chpasswd --crypt-method SHA256
cd "/home/$user"
umask 077
mkdir -p .ssh .config/tigervnc
[[ ! -e /root/.ssh/authorized_keys ]] || cp /root/.ssh/authorized_keys .ssh/
echo lab-vnc | "$(command -v tigervncpasswd || echo vncpasswd)" -f >.config/tigervnc/passwd
# Where TigerVNC looks before 1.14.
ln -sfn .config/tigervnc .vnc
chown -R "$user:" .
