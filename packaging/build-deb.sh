#!/usr/bin/env bash
# Builds the Debian package into dist/. Run it through `make deb`.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022

built=$(packaging/build-portable.sh)
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
architecture=$(dpkg --print-architecture)
root=target/deb
rm -rf "$root"
make --silent --no-print-directory install BUILT="$built" DESTDIR="$root" PREFIX=/usr \
    PAMDIR="/usr/lib/$(gcc -print-multiarch)/security" ZSHDIR=/usr/share/zsh/vendor-completions
docs=$root/usr/share/doc/pam-nrao-job
cat packaging/debian/copyright <(sed '1,/^Copyright/d' LICENSE-MIT) >"$docs/copyright"
maintainer=$(sed -n 's/^Maintainer: //p' packaging/debian/control.in)
printf 'pam-nrao-job (%s) unstable; urgency=medium\n\n  * See NEWS.\n\n -- %s  %s\n' \
    "$version" "$maintainer" "$(date --rfc-email --reference=CHANGELOG.md)" >"$docs/changelog"
cp CHANGELOG.md "$docs/NEWS"
gzip -9n "$docs"/{changelog,NEWS} "$root"/usr/share/man/*/*
(cd "$root" && mkdir DEBIAN && find usr -type f -exec md5sum {} + >DEBIAN/md5sums)

install -D -m 755 -t "$root/DEBIAN" packaging/debian/p*
echo /etc/pam.d/nrao-job-hold >"$root/DEBIAN/conffiles"
sed "s/@VERSION@/$version/; s/@ARCHITECTURE@/$architecture/" packaging/debian/control.in \
    >"$root/DEBIAN/control"

mkdir -p dist
rm -f dist/pam-nrao-job_*.deb
dpkg-deb -Zxz -z1 --root-owner-group --build "$root" dist
