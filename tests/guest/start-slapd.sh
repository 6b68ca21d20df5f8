#!/bin/bash
# Starts an LDAP server that has the account NAME, uid 54321. Usage: start-slapd.sh NAME
set -eu

data_directory=$(mktemp -d)
cat >"$data_directory/slapd.conf" <<CONF
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
moduleload back_mdb
database mdb
suffix o=lab
directory $data_directory
CONF
slapadd -f "$data_directory/slapd.conf" <<LDIF
dn: o=lab
objectClass: organization

dn: uid=$1,o=lab
objectClass: account
objectClass: posixAccount
cn: $1
uidNumber: 54321
gidNumber: 54321
homeDirectory: /home/$1
loginShell: /bin/bash

dn: cn=$1,o=lab
objectClass: posixGroup
gidNumber: 54321
LDIF
slapd -f "$data_directory/slapd.conf" -h ldap://127.0.0.1
install -D -m 600 -t "/home/$1/.ssh" /root/.ssh/authorized_keys
chown -R 54321:54321 "/home/$1"
