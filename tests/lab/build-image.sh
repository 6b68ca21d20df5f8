#!/usr/bin/env bash
# Builds the disk image of a lab guest, unless it is cached, and prints its directory.
# Usage: build-image.sh CACHE_DIR SUITE PACKAGE_LIST...
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

cache=$1
suite=$2
lists=("${@:3}")

packages=$(cd "$(dirname "$0")/../../vagrant/packages" && cat "${lists[@]/%/.txt}")
packages=$(sed '/^#/d; /^$/d' <<<"$packages" | paste -sd,)
packages+=,systemd,systemd-sysv,udev,kmod,iproute2,linux-image-cloud-amd64

name=$(IFS=+ && echo "$suite+${lists[*]}")
image=$cache/$name-$({ echo "$packages"; cat "$0"; } | sha256sum | cut -c1-12)
if [[ -d $image ]]; then
    echo "$image"
    exit
fi

# The files of the image need their real owners, which a user namespace gives without root.
if ((EUID != 0)); then
    exec unshare --map-auto --map-root-user "$0" "$@"
fi

echo "Building the $suite guest (once; a few minutes)" >&2
mkdir -p "$cache"
build_dir=$(mktemp -d "$cache/building.XXXXXX")
trap 'rm -rf --one-file-system "$build_dir"' EXIT
chmod 755 "$build_dir"
root=$build_dir/root
run_logged() { "$@" >"$build_dir/log" 2>&1 || { tail -n 30 "$build_dir/log" >&2 && exit 1; }; }

# shellcheck disable=SC2016 # apt expands the field name
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
run_logged mmdebstrap --mode=unshare --variant=minbase --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt=force-unsafe-io --aptopt='APT::Sandbox::User "root"' \
    "$suite" "$root" ${mirror:+"$mirror"}

mkdir "$build_dir/image"
ssh-keygen -q -t ed25519 -N '' -C lab -f "$build_dir/image/key"
install -D -m 600 "$build_dir/image/key.pub" "$root/root/.ssh/authorized_keys"
echo node >"$root/etc/hostname"
printf '127.0.0.1 localhost\n10.0.2.15 node\n' >"$root/etc/hosts"
: >"$root/etc/resolv.conf"
cat >"$root/etc/systemd/network/lab.network" <<NETWORK
[Match]
MACAddress=52:54:00:12:34:56
[Network]
Address=10.0.2.15/24
NETWORK
systemctl_in_image() { run_logged chroot "$root" systemctl "$@"; }
systemctl_in_image enable systemd-networkd.service
systemctl_in_image mask systemd-networkd-wait-online.service apt-daily.timer apt-daily-upgrade.timer
# Provisioning starts the schedulers once it has configured them.
systemctl_in_image disable slurmd.service slurmctld.service
for service in autofs condor nslcd slapd; do
    chroot "$root" systemctl disable "$service" &>/dev/null || true
done

if [[ -d $root/etc/selinux/default ]]; then
    run_logged chroot "$root" setfiles -F /etc/selinux/default/contexts/files/file_contexts /
fi

cp "$root"/boot/vmlinuz-* "$build_dir/image/kernel"
cp "$root"/boot/initrd.img-* "$build_dir/image/initrd"
run_logged mkfs.ext4 -d "$root" "$build_dir/image/disk" 5G
rm -rf "${cache:?}/$name"-*
mv "$build_dir/image" "$image"
echo "$image"
