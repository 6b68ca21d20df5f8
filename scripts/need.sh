#!/usr/bin/env bash
# Installs what a make target needs on Debian, or lists it when that is not allowed.
# Usage: need.sh [build] [rpm] [lint] [lab]
set -euo pipefail
cd "$(dirname "$0")/.."

# Elsewhere the tools are the builder's to install: gcc, pam-devel, python3, rpm-build and Rust.
[[ -e /etc/debian_version ]] || exit 0

# Runs a command as root, or prints it for an administrator and exits.
run_as_root() {
    if ((EUID == 0)); then
        "$@"
    elif sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; then
        sudo "$@"
    else
        echo "Missing packages. Ask an administrator to run:" >&2
        echo "    ${*@Q}" >&2
        exit 1
    fi
}

run_apt_install() {
    echo "Installing $*"
    local install="DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $*"
    run_as_root sh -c "apt-get -qq update && $install" >/dev/null
}

install_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]} == 0)) || run_apt_install "${missing[@]}"
}

# Debian 12 has QEMU 7.2, which crashes a guest while its kernel patches its own code.
install_qemu() {
    local version mirror
    version=$(dpkg-query -W -f '${Version}' qemu-system-x86 2>/dev/null) || true
    if ! grep -q '^12\.' /etc/debian_version; then
        install_packages qemu-system-x86 qemu-utils
    elif dpkg --compare-versions "$version" lt 1:10; then
        if [[ -z $(apt-get indextargets 'Codename: bookworm-backports') ]]; then
            # shellcheck disable=SC2016 # apt expands the field name
            mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
            run_as_root sh -c "echo 'deb ${mirror:?run apt-get update} bookworm-backports main' \
                >/etc/apt/sources.list.d/bookworm-backports.list"
        fi
        run_apt_install -t bookworm-backports qemu-system-x86 qemu-utils
    fi
}

required_rust_version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
has_required_rust() {
    local installed_version
    installed_version=$(rustc --version 2>/dev/null | cut -d' ' -f2) || return 1
    printf '%s\n' "$required_rust_version" "$installed_version" | sort --check=quiet --version-sort
}

packages=()
for group; do
    case $group in
    build) packages+=(binutils ca-certificates gcc libc6-dev libpam0g-dev python3-venv xz-utils) ;;
    rpm) packages+=(rpm) ;;
    lint) packages+=(lintian shellcheck vagrant) ;;
    lab)
        packages+=(debian-archive-keyring e2fsprogs mmdebstrap openssh-client)
        packages+=(rsync uidmap vncsnapshot)
        ;;
    *) echo "need.sh: unknown group $group" >&2 && exit 2 ;;
    esac
done
# Debian 12 has no package of rustup.
if ! has_required_rust && ! command -v rustup >/dev/null && ! grep -q '^12\.' /etc/debian_version; then
    packages+=(rustup)
fi
install_packages "${packages[@]}"
[[ " $* " != *" lab "* ]] || install_qemu

if ! has_required_rust && command -v rustup >/dev/null; then
    rustup toolchain install stable
    rustup override set stable
fi
if ! has_required_rust; then
    echo "Rust $required_rust_version or later is needed: install it with rustup." >&2
    exit 1
fi
