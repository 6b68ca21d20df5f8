//! Which scenarios run on which guest.

use lab::htcondor::{self, HtCondor};
use lab::slurm::{self, PLAIN, WITH_CONTAIN};
use lab::{
    DEBIAN_11, DEBIAN_12, DEBIAN_12_V2, DEBIAN_13, DEBIAN_13_V1, Platform, Scheduler, WITH_GNOME,
    WITH_KERBEROS, WITH_SELINUX,
};

use crate::{
    Scenario, access, admin, confinement, doctor, enforcement, faults, gpu_revocation,
    htcondor_only, job_environment, job_selection, kerberos, lifetime, load, lockouts, memory,
    multiple_jobs, observability, options, package, pam_services, platforms, reaper, reservations,
    slurm_controller, slurm_gpus, slurm_only, slurm_sites, spoofing, user_manager,
};

/// A scheduler configuration and the scenarios that run under it.
#[derive(Clone)]
pub struct Stage {
    pub scheduler: &'static dyn Scheduler,
    pub scenarios: Vec<Scenario>,
    /// The directory in `pam.d` that replaces the distribution's stack for sshd.
    pub pam_files: Option<&'static str>,
}

impl Stage {
    fn with_pam_files(self, name: &'static str) -> Self {
        Self { pam_files: Some(name), ..self }
    }
}

pub struct GuestPlan {
    pub platform: Platform,
    /// With the platform's name, this names the guest's directory in `target/lab`.
    pub name: &'static str,
    pub stages: Vec<Stage>,
}

fn plan_stage(scheduler: &'static dyn Scheduler, groups: &[&[Scenario]]) -> Stage {
    Stage { scheduler, scenarios: groups.concat(), pam_files: None }
}

fn plan_guest(platform: Platform, name: &'static str, stages: &[Stage]) -> GuestPlan {
    GuestPlan { platform, name, stages: stages.to_vec() }
}

pub fn list_guests() -> Vec<GuestPlan> {
    if std::env::var_os("SOAK").is_some() {
        [plan_soak(), plan_core(), plan_features()].into_iter().flatten().collect()
    } else if htcondor::get_custom_prefix().is_some() {
        let stages = [plan_stage(
            &HtCondor,
            &[&list_htcondor_core(), memory::RESERVATION, lifetime::ALL, user_manager::MANAGER],
        )];
        [DEBIAN_13, DEBIAN_12]
            .map(|platform| plan_guest(platform, "other-htcondor", &stages))
            .into()
    } else if slurm::get_custom_prefix().is_some() {
        let plain = plan_stage(&PLAIN, &[&list_core(), faults::WARM_UP, slurm_only::PLAIN]);
        let contain = plan_stage(
            &WITH_CONTAIN,
            &[
                &list_core(),
                slurm_only::WITH_CONTAIN,
                job_environment::ALL,
                job_environment::NAMESPACES,
                slurm_sites::ALL,
                slurm_gpus::ALL,
                slurm_controller::ALL,
                job_selection::PIN,
                gpu_revocation::REQUEUE,
            ],
        );
        vec![plan_guest(DEBIAN_13, "other-slurm", &[plain, contain])]
    } else if lab::get_custom_systemd_root().is_some() {
        let common = [confinement::ALL, memory::BATCH_JOB].concat();
        // These need a user manager, which is masked on v2.
        let v1 = [
            &common,
            pam_services::SU,
            user_manager::SCOPES,
            enforcement::DEVICES,
            gpu_revocation::ALL,
        ];
        let v2 = [&common, enforcement::SYSTEMD_239_V2];
        [(DEBIAN_11, &v1[..]), (DEBIAN_12_V2, &v2)]
            .map(|(platform, groups)| {
                let stage = plan_stage(&WITH_CONTAIN, groups).with_pam_files("rhel8");
                plan_guest(platform, "other-systemd", &[stage])
            })
            .into()
    } else {
        plan_test()
    }
}

fn list_core() -> Vec<Scenario> {
    [confinement::ALL, memory::BATCH_JOB, user_manager::SCOPES].concat()
}

fn list_htcondor_core() -> Vec<Scenario> {
    [
        &list_core(),
        multiple_jobs::ALL,
        pam_services::SU,
        pam_services::CRON,
        htcondor_only::ISOLATION,
        htcondor_only::FEATURES,
        spoofing::ALL,
    ]
    .concat()
}

/// The scenarios of `groups` that are in `names`, in that order.
fn select_scenarios(groups: &[&[Scenario]], names: &[&str]) -> Vec<Scenario> {
    let scenarios = groups.concat();
    let find = |name: &&str| scenarios.iter().copied().find(|scenario| scenario.0 == *name);
    names.iter().map(|name| find(name).unwrap_or_else(|| panic!("no scenario {name}"))).collect()
}

/// `make test`: the main path and the guarantees of docs/security.md, on one guest for each cgroup
/// version. Debian 11 runs the most, as a scenario costs half as much there.
fn plan_test() -> Vec<GuestPlan> {
    let slurm = select_scenarios(
        &[&list_core(), gpu_revocation::REQUEUE, reservations::ALL],
        &[
            "every_login_method_is_confined",
            "login_memory_never_causes_an_oom_kill_of_the_task",
            "scopes_are_migrated_and_manager_limits_follow_the_jobs",
            "requeued_job_replaces_the_gpu_of_its_previous_run",
            "vnc_starts_a_desktop_that_only_its_owner_can_access",
        ],
    );
    let htcondor = select_scenarios(
        &[confinement::ALL, htcondor_only::ISOLATION, spoofing::ALL],
        &[
            "only_the_owner_is_admitted_and_each_decision_is_logged",
            "reused_slot_keeps_nothing_of_the_previous_user",
            "spoofed_processes_and_cgroups_are_ignored",
        ],
    );
    let debian_13 = [
        plan_stage(&WITH_CONTAIN, &[&slurm]).with_pam_files("rhel9"),
        plan_stage(&HtCondor, &[&htcondor]),
    ];
    let faults_and_cleanup = select_scenarios(
        &[faults::HELPER, gpu_revocation::ALL, reaper::ALL],
        &[
            "helper_can_be_killed_upgraded_and_stopped_at_any_time",
            "gpu_is_revoked_after_helper_restart",
            "reaper_removes_only_the_users_files",
        ],
    );
    let debian_11 = [
        plan_stage(&WITH_CONTAIN, &[confinement::ALL]).with_pam_files("rhel8"),
        plan_stage(
            &WITH_CONTAIN,
            &[access::ALL, pam_services::SU, pam_services::CRON, &faults_and_cleanup],
        ),
    ];
    vec![plan_guest(DEBIAN_13, "test", &debian_13), plan_guest(DEBIAN_11, "test", &debian_11)]
}

/// The part of `make soak` that covers the main path and the guarantees in all their variants.
fn plan_core() -> Vec<GuestPlan> {
    let htcondor = [plan_stage(
        &HtCondor,
        &[&list_core(), htcondor_only::ISOLATION, spoofing::ALL, htcondor_only::V2],
    )];
    let debian_13 = [plan_stage(
        &WITH_CONTAIN,
        &[
            &list_core(),
            lifetime::ALL,
            user_manager::MANAGER,
            gpu_revocation::CONSOLE,
            gpu_revocation::REQUEUE,
            reservations::ALL,
            doctor::SLURM,
            multiple_jobs::SLURM,
            lockouts::PENALTIES,
        ],
    )];
    let debian_12 = [
        plan_stage(&PLAIN, &[user_manager::SCOPES, memory::BATCH_JOB]).with_pam_files("rhel9"),
        plan_stage(
            &PLAIN,
            &[slurm_only::PLAIN, faults::NODE, pam_services::CRON, multiple_jobs::ALL],
        ),
        plan_stage(&WITH_CONTAIN, &[gpu_revocation::ALL, user_manager::EXCEPTIONS]),
    ];
    let debian_11 = [
        plan_stage(
            &PLAIN,
            &[
                access::ALL,
                faults::HELPER,
                pam_services::SU,
                lockouts::CONFIGURATION,
                lockouts::MASKED_MANAGER,
            ],
        ),
        plan_stage(&WITH_CONTAIN, &[confinement::ALL, reaper::ALL]).with_pam_files("rhel8"),
    ];
    vec![
        plan_guest(DEBIAN_13, "htcondor", &htcondor),
        plan_guest(DEBIAN_13, "slurm", &debian_13),
        plan_guest(DEBIAN_12, "slurm", &debian_12),
        plan_guest(DEBIAN_11, "slurm", &debian_11),
    ]
}

/// The part of `make soak` that covers the other features.
fn plan_features() -> Vec<GuestPlan> {
    let htcondor = [plan_stage(
        &HtCondor,
        &[htcondor_only::FEATURES, memory::RESERVATION, doctor::HTCONDOR, job_selection::PIN],
    )];
    let debian_12 = [
        plan_stage(&PLAIN, &[admin::ALL, enforcement::DEVICES, observability::ACTIONS]),
        plan_stage(&WITH_CONTAIN, &[options::ALL]),
    ];
    let debian_13 = [
        plan_stage(
            &WITH_CONTAIN,
            &[faults::WARM_UP, job_environment::ALL, memory::RESERVATION, enforcement::DEVICES],
        ),
        plan_stage(&PLAIN, &[memory::SLEEPING_JOB]),
    ];
    let debian_11 = [
        plan_stage(
            &PLAIN,
            &[
                faults::WARM_UP,
                observability::HELPER,
                package::REMOVAL,
                pam_services::ADMINISTRATION,
            ],
        ),
        plan_stage(&WITH_CONTAIN, &[job_selection::PIN, options::SUSPENDED_JOB]),
    ];
    vec![
        plan_guest(DEBIAN_13, "features-htcondor", &htcondor),
        plan_guest(DEBIAN_12, "features", &debian_12),
        plan_guest(DEBIAN_13, "features", &debian_13),
        plan_guest(DEBIAN_11, "features", &debian_11),
    ]
}

/// `make soak`: slow scenarios, and repeats on further platforms and configurations. Guests start
/// in this order as others finish, so the longest are first.
fn plan_soak() -> Vec<GuestPlan> {
    let cycles = [plan_stage(&WITH_CONTAIN, &[load::SEQUENTIAL])];
    let debian_12 = [
        plan_stage(
            &PLAIN,
            &[
                confinement::ALL,
                lifetime::ALL,
                user_manager::MANAGER,
                memory::RESERVATION,
                faults::WARM_UP,
            ],
        ),
        plan_stage(
            &WITH_CONTAIN,
            &[
                slurm_only::WITH_CONTAIN,
                confinement::ALL,
                user_manager::SCOPES,
                user_manager::LIMIT_UPDATES,
                gpu_revocation::CONSOLE,
                pam_services::SU,
                lockouts::MASKED_MANAGER,
                load::CONCURRENT,
                faults::SLOW,
            ],
        ),
    ];
    let plain = [plan_stage(
        &PLAIN,
        &[
            &list_core(),
            faults::WARM_UP,
            user_manager::EXCEPTIONS,
            user_manager::LIMIT_UPDATES,
            gpu_revocation::ALL,
            pam_services::CRON,
            lockouts::CONFIGURATION,
            slurm_only::PLAIN,
        ],
    )];
    let htcondor = [plan_stage(
        &HtCondor,
        &[
            reservations::ALL,
            reservations::HTCONDOR,
            htcondor_only::EDGE_CASES,
            htcondor_only::SITES,
            multiple_jobs::ALL,
            pam_services::SU,
            pam_services::CRON,
            lifetime::ALL,
            user_manager::MANAGER,
        ],
    )];
    let contain = [plan_stage(
        &WITH_CONTAIN,
        &[
            reservations::SLURM,
            lockouts::MIGRATION,
            lockouts::MASKED_MANAGER,
            faults::HELPER,
            faults::HUNG_MOUNT,
            user_manager::LARGE_SCOPE,
            enforcement::MASKING,
            observability::WATCHDOG,
            package::REMOVAL,
            package::UPGRADE,
            slurm_only::MANY_JOBS,
        ],
    )];
    let sites = [plan_stage(
        &WITH_CONTAIN,
        &[slurm_sites::ALL, multiple_jobs::ALL, slurm_only::WITH_CONTAIN, pam_services::SU],
    )];
    let htcondor_v1 = [plan_stage(
        &HtCondor,
        &[
            memory::BATCH_JOB,
            memory::RESERVATION,
            pam_services::SU,
            pam_services::CRON,
            multiple_jobs::ALL,
        ],
    )];
    let selinux = [
        plan_stage(
            &WITH_CONTAIN,
            &[
                platforms::SELINUX_PAM_SERVICES,
                platforms::SELINUX,
                platforms::SELINUX_SSHD_DOMAINS,
                platforms::RPM,
            ],
        ),
        plan_stage(&HtCondor, &[platforms::SELINUX]),
    ];
    let debian_11 = [
        plan_stage(&PLAIN, &[confinement::ALL]),
        plan_stage(&WITH_CONTAIN, &[memory::BATCH_JOB, lockouts::MIGRATION]),
    ];
    vec![
        plan_guest(DEBIAN_13, "soak-cycles", &cycles),
        plan_guest(DEBIAN_12, "soak", &debian_12),
        plan_guest(DEBIAN_13, "soak-plain", &plain),
        plan_guest(DEBIAN_13, "soak-htcondor", &htcondor),
        plan_guest(DEBIAN_13, "soak-contain", &contain),
        plan_guest(DEBIAN_13, "soak-sites", &sites),
        plan_guest(WITH_SELINUX, "soak", &selinux),
        plan_guest(
            DEBIAN_13,
            "soak-gpus",
            &[plan_stage(&WITH_CONTAIN, &[slurm_gpus::ALL, slurm_controller::ALL])],
        ),
        plan_guest(WITH_KERBEROS, "soak", &[plan_stage(&WITH_CONTAIN, &[kerberos::ALL])]),
        plan_guest(WITH_GNOME, "soak", &[plan_stage(&PLAIN, &[lifetime::GNOME])]),
        plan_guest(DEBIAN_13_V1, "soak", &htcondor_v1),
        plan_guest(DEBIAN_13, "pair", &[plan_stage(&WITH_CONTAIN, &[job_selection::TWO_NODES])]),
        plan_guest(DEBIAN_11, "soak", &debian_11),
    ]
}
