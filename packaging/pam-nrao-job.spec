# Packs what `make install` has staged. Run it through `make rpm`.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w1.xzdio

Name: pam-nrao-job
Version: %{package_version}
Release: 1
Summary: PAM module that puts ssh logins inside the user's batch job
License: MIT OR Apache-2.0
Requires: pam, systemd, systemd-pam

%description
Admits a user to a cluster node while they have a job there, confines the
login to that job, and keeps their runtime directory while the job lives.
Installing it changes no login; "nrao-job enable" does.

%install
cp -a %{staged}/. %{buildroot}

# After the whole transaction, which may bring the SELinux tools.
%posttrans
if command -v semodule >/dev/null && [ -e /etc/selinux/config ]; then
    # A failure shows in `nrao-job doctor`, and keeps `nrao-job enable` from proceeding.
    semodule -X 200 -i /usr/share/selinux/packages/nrao_job.cil || true
    restorecon -Ri /usr/sbin/nrao-session-helper /run/nrao-job /var/lib/nrao-job || true
fi
# Does nothing unless the node is enabled. A failure shows in `nrao-job doctor`.
nrao-job upgrade || true
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    # After an upgrade. The sockets stay open, so logins wait and are not refused.
    systemctl try-restart nrao-session-helper.service || true
    # After a removal under a running helper, the socket units are active without descriptors.
    nrao-job repair-sockets || true
fi

%preun
# A stack that names a missing module refuses everyone but root.
[ "$1" != 0 ] || nrao-job disable >/dev/null

%postun
if [ "$1" = 0 ]; then
    [ ! -d /run/systemd/system ] || systemctl daemon-reload
    # A helper that is still draining needs its policy.
    if command -v semodule >/dev/null && [ -z "$(ls /run/nrao-job/users 2>/dev/null)" ]; then
        semodule -X 200 -r nrao_job 2>/dev/null || true
    fi
fi

%files
%config(noreplace) /etc/pam.d/nrao-job-hold
%dir /var/lib/nrao-job
/usr/bin/nrao-job
/usr/lib/systemd/system/*
/usr/lib64/security/pam_nrao_job.so
/usr/sbin/nrao-session-helper
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/selinux/packages/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/pam-nrao-job
%doc /usr/share/man/*/*
%license /usr/share/licenses/pam-nrao-job
