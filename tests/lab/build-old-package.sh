#!/usr/bin/env bash
# Builds the Debian package that the upgrade scenario starts from, unless it is cached, and prints
# its directory.
set -euo pipefail
cd "$(dirname "$0")/../.."

commit=db692e1
output_directory=$NRAO_CACHE/packages/$commit
if [[ ! -d $output_directory ]]; then
    echo "Building the package of commit $commit (once; a few minutes)" >&2
    mkdir -p "$NRAO_CACHE/packages"
    # With its own target directory: cargo compares mtimes, so in a shared one it would take the
    # current crates' artifacts for those of the archive's older files.
    source_directory=$(mktemp -d "$NRAO_CACHE/packages/building.XXXXXX")
    trap 'rm -rf "$source_directory"' EXIT
    git archive "$commit" | tar -x -C "$source_directory"
    "$source_directory/packaging/build-deb.sh" >&2
    mv "$source_directory/dist" "$output_directory"
fi
echo "$output_directory"
