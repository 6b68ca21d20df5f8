#!/bin/bash
# Lets the calling user ssh from the node to any guest.
set -eu
cd ~/.ssh

[[ -e id_ed25519 ]] || ssh-keygen -qt ed25519 -N '' -f id_ed25519
cat id_ed25519.pub >>authorized_keys
printf 'StrictHostKeyChecking no\nKexAlgorithms curve25519-sha256\n' >config
