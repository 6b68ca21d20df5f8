#!/usr/bin/env bash
# Turns a booted machine that has the packages of packages/ into a test node. Run as root.
set -euo pipefail

cd "$(dirname "$0")/provision"
for part in users gpus slurm; do
    "./$part.sh"
done
