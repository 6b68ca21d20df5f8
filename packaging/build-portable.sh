#!/usr/bin/env bash
# Builds the programs for glibc 2.28, whatever the host's version, and prints their directory.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=$NRAO_CACHE/zigbuild-0.25.1
if [[ ! -e $tools/ready ]]; then
    echo "Installing the zig linker in $tools" >&2
    /usr/bin/python3 -m venv "$tools"
    "$tools/bin/pip" install --quiet cargo-zigbuild==0.25.1 ziglang==0.17.1 >&2
    touch "$tools/ready"
fi

# The linker must find libpam and no other library of the host.
mkdir -p target/libpam
ln -sf "$(gcc -print-file-name=libpam.so)" target/libpam/
target=$(uname -m)-unknown-linux-gnu
PATH=$tools/bin:$PATH RUSTFLAGS="-L $PWD/target/libpam" \
    cargo zigbuild --release --locked --target-dir target/portable --target "$target.2.28" \
    --package nrao-job --package nrao-session-helper --package pam_nrao_job >&2
echo "target/portable/$target/release"
