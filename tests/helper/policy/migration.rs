use nrao_session_helper::model::{AttachReason, DeviceId, DeviceSet};
use nrao_session_helper::policy::migration::{
    EscapedProcess, Migration, ScopeKind, classify_scope, decide_migration, is_launcher,
};

use crate::fake::get_gpu;

#[test]
fn first_unit_below_the_slices_decides_the_kind_of_scope() {
    for (path, is_v2, expected) in [
        ("tmux-spawn-1.scope", true, Some(ScopeKind::Plain)),
        ("app.slice/app-org.gnome.Terminal.slice/vte-spawn-1.scope", true, Some(ScopeKind::Plain)),
        ("user.slice/libpod-12ab.scope/container", true, Some(ScopeKind::Container)),
        ("libpod-1.slice/a.scope/init.scope", true, Some(ScopeKind::Plain)),
        ("user.slice/libpod-conmon-12ab.scope", true, None),
        ("podman-1.scope", true, None),
        ("podman-1.scope", false, Some(ScopeKind::Plain)),
        ("podman-pause-1.scope", false, None),
        ("app.slice/nested.service/a.scope", true, None),
        ("init.scope", true, None),
        ("", true, None),
    ] {
        assert_eq!(classify_scope(path.as_ref(), is_v2), expected, "{path}");
    }
}

#[test]
fn launchers_include_sealed_copies() {
    let programs = ["/usr/bin/crun", "/memfd:runc_cloned", "/", "/bin/bash"];
    assert_eq!(programs.map(|program| is_launcher(program.as_ref())), [true, true, true, false]);
}

#[test]
fn origin_is_never_guessed() {
    let find_job =
        |ancestor_job, has_root_ancestor, has_single_origin, environment_jobs: &[usize]| {
            let environment_jobs = environment_jobs.into();
            let process = EscapedProcess {
                ancestor_job,
                has_root_ancestor,
                has_single_origin,
                environment_jobs,
                ..Default::default()
            };
            match decide_migration(&process, &[Some([].into()), Some([].into())]) {
                Migration::Move { job_index, .. } => Some(job_index),
                Migration::Leave => None,
            }
        };
    assert_eq!(find_job(Some(1), true, true, &[0]), Some(1));
    assert_eq!(find_job(None, true, true, &[1]), None);
    assert_eq!(find_job(None, false, true, &[1]), Some(0));
    assert_eq!(find_job(None, false, false, &[1]), Some(1));
    assert_eq!(find_job(None, false, false, &[0, 1]), None);
    assert_eq!(find_job(None, false, false, &[]), None);
}

#[test]
fn process_never_takes_a_denied_device_into_a_job() {
    let [gpu_0, gpu_1, terminal] =
        [get_gpu(0), get_gpu(1), DeviceId(136, 0)].map(|d| Some(DeviceSet::from([d])));
    for (denied, open_devices, expected) in [
        (vec![gpu_0.clone()], gpu_1.clone(), true),
        (vec![gpu_0.clone()], gpu_0.clone(), false),
        (vec![gpu_0.clone()], None, false),
        (vec![Some([].into())], None, true),
        (vec![None], terminal.clone(), true),
        (vec![None], gpu_1, false),
        (vec![None], None, false),
        (vec![], terminal, false),
    ] {
        let process = EscapedProcess {
            has_single_origin: true,
            is_from_login: true,
            open_devices,
            ..Default::default()
        };
        let is_moved = decide_migration(&process, &denied)
            == Migration::Move { job_index: 0, reason: AttachReason::Migration };
        assert_eq!(is_moved, expected, "{denied:?} {:?}", process.open_devices);
    }
}
