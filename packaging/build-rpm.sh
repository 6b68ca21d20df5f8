#!/usr/bin/env bash
# Builds the RPM package into dist/. Run it through `make rpm`.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022

built=$(packaging/build-portable.sh)
top=$PWD/target/rpm
root=$top/staged
rm -rf "$top"
make --silent --no-print-directory install BUILT="$built" DESTDIR="$root" PREFIX=/usr \
    PAMDIR=/usr/lib64/security
install -D -m 644 -t "$root/usr/share/licenses/pam-nrao-job" LICENSE-*
install -m 644 -t "$root/usr/share/doc/pam-nrao-job" CHANGELOG.md
gzip -9n "$root"/usr/share/man/*/*
# rpmbuild reads the needs of a library only if it is executable.
chmod 755 "$root"/usr/lib64/security/*.so

rpmbuild --quiet -bb --dbpath "$top/db" --define "_topdir $top" --define "staged $root" \
    --define "package_version $(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)" \
    packaging/pam-nrao-job.spec
mkdir -p dist
rm -f dist/pam-nrao-job-*.rpm
mv -v "$top"/RPMS/*/*.rpm dist/
