#!/bin/bash
# Serves the account NAME, uid 54321, through nslcd. Usage: start-ldap.sh NAME
set -eu

/opt/guest/start-slapd.sh "$1"
printf 'uid nslcd\ngid nslcd\nuri ldap://127.0.0.1\nbase o=lab\n' >/etc/nslcd.conf
systemctl start nslcd
sed -i -E 's/^(passwd|group):.*/& ldap/' /etc/nsswitch.conf
