//! Requirements on the packaged files, such as those for loading into sshd, and `make install`.

use std::process::Command;

use lab::{find_package, get_repository_root, run_command};

fn run_in_extracted_deb(script: &str) -> String {
    let directory = tempfile::tempdir().expect("a temporary directory");
    run_command(
        Command::new("dpkg-deb").arg("--extract").arg(find_package("deb")).arg(directory.path()),
    )
    .assert_success();
    let script = format!("module=$(find . -name pam_nrao_job.so); {script}");
    run_command(
        Command::new("bash").args(["-eo", "pipefail", "-c", &script]).current_dir(&directory),
    )
    .assert_success()
}

#[test]
fn module_exports_only_the_pam_hooks() {
    let exported = run_in_extracted_deb("nm -D --defined-only --format=just-symbols $module");
    let hooks =
        ["acct_mgmt", "authenticate", "chauthtok", "close_session", "open_session", "setcred"];
    assert_eq!(exported, hooks.map(|hook| format!("pam_sm_{hook}")).join("\n"));
}

#[test]
fn module_imports_no_thread_or_signal_function() {
    let imported = run_in_extracted_deb("nm -D --undefined-only --format=just-symbols $module");
    assert!(imported.contains("pam_syslog"), "{imported}");
    for call in ["pthread_create", "clone", "fork", "sigaction", "signal", "setenv", "openlog"] {
        assert!(!imported.lines().any(|line| line.split('@').next() == Some(call)), "{call}");
    }
}

#[test]
fn module_is_nodelete_and_needs_only_libc_and_libpam() {
    let dynamic = run_in_extracted_deb("readelf -d $module");
    assert!(dynamic.contains("NODELETE"), "{dynamic}");
    for line in dynamic.lines().filter(|line| line.contains("NEEDED")) {
        let allowed = ["[libpam.", "[libc.", "[libpthread.", "[libdl.", "[ld-linux"];
        assert!(allowed.iter().any(|library| line.contains(library)), "{line}");
    }
}

#[test]
fn nothing_needs_a_glibc_after_2_28() {
    let files = "$module usr/bin/* usr/sbin/*";
    let newest = run_in_extracted_deb(&format!(
        "readelf -V {files} | grep -oP 'GLIBC_2\\.\\K\\d+' | sort -n | tail -1"
    ));
    assert!(newest.parse::<u32>().unwrap() <= 28, "GLIBC_2.{newest}");
}

#[test]
fn make_install_follows_prefix_and_destdir() {
    let listing = run_in_extracted_deb(&format!(
        "mkdir built; cp usr/bin/* usr/sbin/* built; cp $module built/libpam_nrao_job.so
         make -s -C {:?} install BUILT=$PWD/built DESTDIR=$PWD/stage PREFIX=/opt/site
         cd stage; find . -type f; grep -h ^ExecStart etc/systemd/system/*.service",
        get_repository_root()
    ));
    for expected in [
        "./opt/site/bin/nrao-job\n",
        "./opt/site/sbin/nrao-session-helper\n",
        "/security/pam_nrao_job.so\n",
        "./etc/pam.d/nrao-job-hold\n",
        "./opt/site/share/man/man1/nrao-job.1\n",
        "ExecStart=/opt/site/sbin/nrao-session-helper",
    ] {
        assert!(listing.contains(expected), "{expected} is not in {listing}");
    }
}

#[test]
fn lintian_finds_nothing() {
    let mut lintian = Command::new("lintian");
    let report = run_command(lintian.args(["--fail-on", "error,warning"]).arg(find_package("deb")))
        .assert_success();
    assert_eq!(report, "");
}

#[test]
fn both_packages_have_the_manuals_the_completions_and_the_policy() {
    let database = tempfile::tempdir().unwrap();
    let query_rpm = |what: &str| {
        let mut rpm = Command::new("rpm");
        run_command(
            rpm.arg("--dbpath").arg(database.path()).args(["-qp", what]).arg(find_package("rpm")),
        )
        .assert_success()
    };
    for listing in [query_rpm("--list"), run_in_extracted_deb("find . -type f")] {
        let manuals =
            "nrao-job.1.gz pam_nrao_job.toml.5.gz pam_nrao_job.8.gz nrao-session-helper.8.gz";
        let others = ["completions/nrao-job", "_nrao-job", "nrao-job.fish", "nrao_job.cil"];
        for file in manuals.split(' ').chain(others) {
            assert!(listing.lines().any(|line| line.ends_with(file)), "{file} is not in {listing}");
        }
    }
    // RHEL 8's rpm reads no later format.
    assert!(!query_rpm("--requires").contains("PayloadIsZstd"));
}
