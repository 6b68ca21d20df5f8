#!/bin/sh
# Prints the password of the accounts of vagrant/add-user.sh, for SSH_ASKPASS.
echo lab-password
