//! An admitted login: its requests, environment, mounts and banner.

use std::ffi::CString;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::{fs, thread};

use nrao_protocol::ids::{JobId, SchedulerKind, Uid};
use nrao_protocol::limits::Limits;
use nrao_protocol::message::{Mount, Namespace, NamespaceKind, Request, SessionOptions};
use nrao_protocol::paths::CONFIG;
use nrao_protocol::refusal::Reason;
use pam::constants::PAM_TEXT_INFO;
use rustix::fs::CWD;
use rustix::mount::{MountPropagationFlags, OpenTreeFlags, mount_change, open_tree};

use crate::libpam::{Hook, PAM_SESSION_ERR, PAM_SUCCESS};
use crate::sandbox::{Sandbox, run_in_sandbox};

#[test]
fn session_hook_sets_the_environment() {
    run_in_sandbox(|sandbox| {
        let helper = sandbox.start_admitting_helper(|_| {});
        let login = sandbox.start_login("alice", "");
        assert_eq!(login.run_hook(Hook::Account).code, PAM_SUCCESS);
        assert_eq!(login.get_variable(c"SLURM_JOB_ID"), None);
        assert!(login.get_variable(c"NRAO_JOB_WAITED_MS").is_some());
        assert_eq!(login.run_hook(Hook::OpenSession).code, PAM_SUCCESS);
        assert_eq!(login.get_variable(c"SLURM_JOB_ID").unwrap(), "12");
        assert_eq!(login.get_variable(c"NRAO_JOB_WAITED_MS"), None);
        assert_eq!(login.get_variable(c"XDG_SESSION_CLASS"), None);
        assert_eq!(login.run_hook(Hook::CloseSession).code, PAM_SUCCESS);
        assert!(matches!(helper.take_requests()[..], [Request::Check(_), Request::Attach(_)]));
    });
}

#[test]
fn session_hook_does_not_trust_the_account_hook() {
    run_in_sandbox(|sandbox| {
        sandbox.start_admitting_helper(|_| {});
        let login = sandbox.start_login("alice", "");
        assert_eq!(login.run_hook(Hook::Account).code, PAM_SUCCESS);
        sandbox.start_refusing_helper(Reason::Ending);
        login.run_hook(Hook::OpenSession).assert_logged(PAM_SESSION_ERR, "reason=ending");
    });
}

#[test]
fn request_has_the_uid_and_the_options() {
    run_in_sandbox(|sandbox| {
        let helper = sandbox.start_admitting_helper(|_| {});
        let options = "nodename=n1 disable_x11=1 join_container=false";
        sandbox.start_login("bob", options).run_hook(Hook::OpenSession);
        let request = helper.take_login_request();
        let node_name = Some("n1".into());
        let expected =
            SessionOptions { node_name, disable_x11: true, disable_private_mounts: true };
        assert_eq!((request.uid, request.timeout_ms, request.options), (Uid(1001), 5000, expected));
        for (action, expected) in
            [("newest", [false, false]), ("allow", [false, true]), ("deny", [true, true])]
        {
            let login = sandbox.start_login("bob", &format!("action_unknown={action}"));
            let actual = [Hook::Account, Hook::OpenSession].map(|hook| {
                login.run_hook(hook);
                helper.take_login_request().require_unique_job
            });
            assert_eq!(actual, expected, "{action}");
        }
    });
}

#[test]
fn user_can_shorten_the_timeout_by_at_most_half() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file(CONFIG, "timeout_seconds = 40");
        let helper = sandbox.start_admitting_helper(|_| {});
        for (assignment, expected_ms) in [
            (c"NRAO_JOB_WAITED_MS=1000", 39_000),
            (c"NRAO_JOB_WAITED_MS=18446744073709551615", 20_000),
            (c"NRAO_JOB_WAITED_MS=-1", 40_000),
        ] {
            let login = sandbox.start_login("alice", "");
            login.set_variable(assignment);
            login.run_hook(Hook::OpenSession);
            assert_eq!(helper.take_login_request().timeout_ms, expected_ms);
        }
    });
}

#[test]
fn connection_comes_from_the_kernel_and_not_from_the_environment() {
    run_in_sandbox(|sandbox| {
        let helper = sandbox.start_admitting_helper(|_| {});
        let get_addresses = |options| {
            let login = sandbox.start_login("alice", options);
            login.set_variable(c"SSH_CONNECTION=192.0.2.1 1000 192.0.2.2 22");
            login.run_hook(Hook::OpenSession);
            helper.take_login_request().connection.map(|found| (found.client, found.server))
        };
        assert_eq!(get_addresses(""), None);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        // Like sshd, this process keeps only the server's end.
        drop(TcpStream::connect(server).unwrap());
        let (_socket, client) = listener.accept().unwrap();
        assert_eq!(get_addresses(""), Some((client, server)));
        assert_eq!(get_addresses("role=cron"), None);
    });
}

#[test]
fn variable_that_cannot_be_set_refuses_the_login() {
    run_in_sandbox(|sandbox| {
        sandbox.start_admitting_helper(|setup| setup.environment.push(("A".into(), "\0".into())));
        let result = sandbox.start_login("alice", "").run_hook(Hook::OpenSession);
        result.assert_logged(PAM_SESSION_ERR, r#"reason=placement-failed cause="cannot set A""#);
    });
}

#[test]
fn banner_lists_the_limits_the_other_jobs_and_the_notes() {
    run_in_sandbox(|sandbox| {
        let assert_banner = |expected: &str| {
            let result = sandbox.start_login("alice", "").run_hook(Hook::OpenSession);
            assert_eq!(result.messages, [(PAM_TEXT_INFO, expected.into())]);
        };
        sandbox.start_admitting_helper(|_| {});
        assert_banner("You are in Slurm job 12: no CPU limit, no memory limit.");
        sandbox.start_admitting_helper(|setup| {
            setup.limits = Limits { cpus: Some(2), memory_bytes: Some(8 << 30) };
            setup.gpu_files = vec!["/dev/nvidia0".into(), "/dev/nvidia1".into()];
            setup.environment.push(("CUDA_VISIBLE_DEVICES".into(), "1".into()));
            setup.selection.others = vec![JobId::new(SchedulerKind::HtCondor, "7.0")];
            setup.selection.other_count = 3;
            setup.notes.push("A note.".into());
        });
        assert_banner(
            "You are in Slurm job 12: 2 CPUs, 8 GB of memory, 1 GPU.\n\
             You also have HTCondor job 7.0 and 2 more here. Choose with `nrao-job use JOB`.\n\
             A note.",
        );
    });
}

#[test]
fn tmux_directory_is_set_if_it_exists_and_never_refuses_the_login() {
    run_in_sandbox(|sandbox| {
        const DIRECTORY: &str = "/run/user/1000/job-12";
        sandbox.start_admitting_helper(|setup| setup.tmux_directory = Some(DIRECTORY.into()));
        let login = sandbox.start_login("alice", "");
        let result = login.run_hook(Hook::OpenSession);
        assert_eq!((result.code, result.log[0].0), (PAM_SUCCESS, libc::LOG_WARNING));
        assert_eq!(login.get_variable(c"TMUX_TMPDIR"), None);
        fs::create_dir_all(DIRECTORY).unwrap();
        let login = sandbox.start_login("alice", "");
        login.run_hook(Hook::OpenSession);
        assert_eq!(login.get_variable(c"TMUX_TMPDIR").unwrap(), DIRECTORY);
    });
}

/// The helper offers `/run/job` as the login's `/run/scratch`. Only the former contains `file`.
fn start_helper_with_mount(sandbox: &Sandbox, source: Option<&'static str>) {
    sandbox.write_file("/run/job/file", "");
    fs::create_dir_all("/run/scratch").unwrap();
    sandbox.start_admitting_helper(move |setup| {
        let flags = source.map_or(OpenTreeFlags::OPEN_TREE_CLONE, |_| OpenTreeFlags::empty());
        let tree = Some(open_tree(CWD, "/run/job", flags).unwrap());
        setup.mounts.push(Mount {
            path: "/run/scratch".into(),
            source: source.map(Into::into),
            tree,
        });
    });
}

#[test]
fn private_mount_is_visible_only_to_the_login() {
    run_in_sandbox(|sandbox| {
        // As under systemd.
        mount_change("/run", MountPropagationFlags::SHARED).unwrap();
        let file = Path::new("/run/scratch/file");
        for source in [None, Some("/run/job")] {
            start_helper_with_mount(sandbox, source);
            // unshare(2) changes the mount namespace of the calling thread only.
            thread::scope(|scope| {
                scope.spawn(|| {
                    let result = sandbox.start_login("alice", "").run_hook(Hook::OpenSession);
                    result.assert_logged(PAM_SUCCESS, "outcome=placed");
                    assert!(file.exists(), "{source:?}");
                });
            });
            assert!(!file.exists(), "{source:?}");
        }
    });
}

#[test]
fn replaced_mount_source_refuses_the_login() {
    run_in_sandbox(|sandbox| {
        std::os::unix::fs::symlink("/etc", "/run/replaced").unwrap();
        start_helper_with_mount(sandbox, Some("/run/replaced"));
        let result = sandbox.start_login("alice", "").run_hook(Hook::OpenSession);
        result.assert_logged(PAM_SESSION_ERR, "reason=placement-failed");
        result.assert_logged(PAM_SESSION_ERR, "has been moved");
        assert!(!Path::new("/run/scratch/passwd").exists());
    });
}

#[test]
fn mount_without_a_descriptor_refuses_the_login() {
    run_in_sandbox(|sandbox| {
        sandbox.start_admitting_helper(|setup| {
            setup.mounts.push(Mount { path: "/run".into(), source: None, tree: None });
        });
        let result = sandbox.start_login("alice", "").run_hook(Hook::OpenSession);
        result.assert_logged(PAM_SESSION_ERR, "no descriptor received for /run");
    });
}

#[test]
fn ticket_cache_stays_reachable_and_the_caller_gets_the_nodes_tmp_back() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file("/run/job/file", "");
        sandbox.start_admitting_helper(|setup| {
            let tree = open_tree(CWD, "/run/job", OpenTreeFlags::OPEN_TREE_CLONE).ok();
            setup.mounts.push(Mount { path: "/tmp".into(), source: None, tree });
        });
        let cache = tempfile::NamedTempFile::new_in("/tmp").unwrap();
        let name = cache.path().file_name().unwrap().display();
        let log_in = || {
            let login = sandbox.start_login("alice", "");
            login.set_variable(&CString::new(format!("KRB5CCNAME=FILE:/tmp/{name}")).unwrap());
            assert_eq!(login.run_hook(Hook::OpenSession).code, PAM_SUCCESS);
            let value = login.get_variable(c"KRB5CCNAME").unwrap();
            assert!(Path::new(value.strip_prefix("FILE:").unwrap()).exists(), "{value}");
            assert!(Path::new("/tmp/file").exists() && !cache.path().exists());
            login.run_hook(Hook::CloseSession);
            assert!(cache.path().exists());
        };
        thread::scope(|scope| drop(scope.spawn(log_in)));
        assert_eq!(fs::read_dir("/run/nrao-job/node-tmp").unwrap().count(), 0);
    });
}

#[test]
fn login_joins_the_jobs_namespace_or_is_refused() {
    run_in_sandbox(|sandbox| {
        let read_namespace = || fs::read_link("/proc/thread-self/ns/ipc").unwrap();
        let create_namespace = move || {
            nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWIPC).unwrap();
            (fs::File::open("/proc/thread-self/ns/ipc").unwrap(), read_namespace())
        };
        let (file, expected) = thread::spawn(create_namespace).join().unwrap();
        for (kind, code) in
            [(NamespaceKind::Pid, PAM_SESSION_ERR), (NamespaceKind::Ipc, PAM_SUCCESS)]
        {
            let file = file.try_clone().unwrap();
            sandbox.start_admitting_helper(move |setup| {
                let descriptor = Some(file.try_clone().unwrap().into());
                setup.namespaces.push(Namespace { kind, descriptor });
            });
            assert_eq!(sandbox.start_login("alice", "").run_hook(Hook::OpenSession).code, code);
            assert_eq!(read_namespace() == expected, code == PAM_SUCCESS);
        }
    });
}
