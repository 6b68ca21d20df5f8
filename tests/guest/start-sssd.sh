#!/bin/bash
# Serves the account NAME, uid 54321, through sssd, with a password in Kerberos.
# Usage: start-sssd.sh NAME
set -eu

/opt/guest/start-slapd.sh "$1"
cat >/etc/krb5.conf <<CONF
[libdefaults]
default_realm = LAB
dns_canonicalize_hostname = false
qualify_shortname = ""
[realms]
LAB = {
    kdc = 127.0.0.1
}
CONF
kdb5_util create -s -P lab-password >/dev/null
kadmin.local addprinc -pw lab-password "$1"
kadmin.local addprinc -randkey host/node
kadmin.local ktadd host/node >/dev/null
install -m 600 /dev/stdin /etc/sssd/sssd.conf <<CONF
[sssd]
domains = lab
[domain/lab]
id_provider = ldap
ldap_uri = ldap://127.0.0.1
ldap_search_base = o=lab
ldap_id_use_start_tls = false
auth_provider = krb5
krb5_realm = LAB
krb5_server = 127.0.0.1
krb5_ccname_template = FILE:/tmp/krb5cc_%U_XXXXXX
CONF
echo 'GSSAPIAuthentication yes' >/etc/ssh/sshd_config.d/lab-kerberos.conf
systemctl reset-failed
systemctl restart krb5-kdc sssd ssh
systemctl start sssd-nss.socket sssd-pam.socket
id "$1" >/dev/null
