//! Derives a job's cgroups from those of its slurmstepd. That works under every naming scheme, and
//! no user can influence it.
//!
//! ```text
//! v2   …/JOB/step_S/slurm                slurmstepd
//!      …/JOB/step_S/user/task_N          the tasks
//! v1   freezer/…/uid_U/job_J             slurmstepd
//!      CONTROLLER/…/uid_U/job_J/step_S   the tasks, in task_N below for some controllers
//! ```

use std::fs::File;
use std::time::Duration;

use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;

use super::step::Step;
use crate::scheduler::TargetCgroups;
use crate::system::cgroup::Cgroup;
use crate::system::cgroup::limits::read_memory_limit;
use crate::system::cgroup::memory::has_memory_controller;

/// The helper's own cgroup in a job, beside the steps.
pub const LOGINS_CGROUP: &str = "logins";

pub struct Layout {
    step: Step,
    /// The step's cgroup on v2, or in the freezer on v1.
    pub step_cgroup: Cgroup,
    stepd: Vec<Cgroup>,
}

impl Layout {
    pub fn find(stepd: Vec<Cgroup>, step: Step) -> Option<Self> {
        let step_cgroup = stepd.iter().find_map(|cgroup| {
            if cgroup.is_v2() && cgroup.get_name() == "slurm" {
                Some(cgroup.parent()).filter(|parent| parent.get_name().starts_with("step_"))
            } else if cgroup.has_v1_controller("freezer") && cgroup.get_name().starts_with("job_") {
                find_v1_step(cgroup, step)
            } else {
                None
            }
        })?;
        Some(Self { step, step_cgroup, stepd })
    }

    /// The cgroup that Slurm freezes to suspend the step.
    pub fn get_freezer(&self) -> Cgroup {
        if self.step_cgroup.is_v2() {
            self.step_cgroup.child("user")
        } else {
            self.step_cgroup.clone()
        }
    }

    /// The job's cgroup in each hierarchy that Slurm manages.
    pub fn list_job_cgroups(&self) -> Vec<Cgroup> {
        let job = self.step_cgroup.parent();
        if job.is_v2() {
            return vec![job];
        }
        let candidates =
            self.stepd.iter().map(|cgroup| cgroup.get_root().child(job.get_relative_path()));
        candidates.filter(Cgroup::exists).collect()
    }

    /// The cgroups of the job's batch and interactive step. They may not exist.
    pub fn get_script_steps(&self) -> [Cgroup; 2] {
        ["step_batch", "step_interactive"].map(|name| self.step_cgroup.parent().child(name))
    }

    /// With `has_own_limit`, logins need a memory cgroup that the job's tasks are not in.
    pub fn find_login_target(&self, has_own_limit: bool) -> TargetCgroups {
        let needs_own_cgroup = |job: &Cgroup| match self.step {
            Step::Extern => false,
            Step::Batch | Step::Interactive => {
                let oom_group = self.get_freezer().read("memory.oom.group").ok().flatten();
                // With OOMKillStep, an OOM kill in a login would also kill the script.
                (has_own_limit && has_memory_controller(job) && read_memory_limit(job).is_some())
                    || oom_group.as_deref() == Some("1")
            }
            // A numbered step may have lower limits than the job, and can end before it.
            Step::Numbered(_) => true,
        };
        self.build_target(|job| match self.step {
            _ if needs_own_cgroup(job) => job.child(LOGINS_CGROUP),
            // slurmstepd picks the leaf.
            Step::Extern => get_task_parent(job, self.step_cgroup.get_name()),
            // Beside the script, Slurm counts, suspends and kills the login as one of the job's.
            _ => find_first_task(get_task_parent(job, self.step_cgroup.get_name())),
        })
    }

    pub fn list_script_processes(&self) -> Vec<Pid> {
        let parent = get_task_parent(&self.step_cgroup.parent(), "step_batch");
        find_first_task(parent).list_processes().unwrap_or_default()
    }

    /// The cgroups of the job's script, if it has one on this node.
    pub fn find_script_target(&self) -> Option<TargetCgroups> {
        let step = self.get_script_steps().into_iter().find(Cgroup::exists)?;
        Some(self.build_target(|job| {
            // On v1 a controller may have no cgroup for this step.
            let parent = Some(get_task_parent(job, step.get_name())).filter(Cgroup::exists);
            parent.map_or_else(|| job.child(LOGINS_CGROUP), find_first_task)
        }))
    }

    fn build_target(&self, locate: impl Fn(&Cgroup) -> Cgroup) -> TargetCgroups {
        TargetCgroups::new(
            self.list_job_cgroups().iter().map(locate).collect(),
            LOGINS_CGROUP.into(),
            &self.stepd,
        )
    }
}

fn get_task_parent(job: &Cgroup, step_name: &str) -> Cgroup {
    let step = job.child(step_name);
    if step.is_v2() { step.child("user") } else { step }
}

/// The job's cgroup, if `target` is one in which no step runs the job's tasks.
pub fn find_job_above_logins(target: &Cgroup) -> Option<Cgroup> {
    let is_user = target.is_v2() && target.get_name() == "user";
    let top = if is_user { target.parent() } else { target.clone() };
    [LOGINS_CGROUP, "step_extern"].contains(&top.get_name()).then(|| top.parent())
}

fn find_v1_step(job: &Cgroup, step: Step) -> Option<Cgroup> {
    let name = match step {
        Step::Extern => "step_extern".into(),
        Step::Batch => "step_batch".into(),
        Step::Interactive => "step_interactive".into(),
        Step::Numbered(number) => format!("step_{number}"),
    };
    // A part of a heterogeneous step has a suffix.
    let is_part = |child: &Cgroup| child.get_name().split('+').next() == Some(name.as_str());
    Some(job.child(&name))
        .filter(Cgroup::exists)
        .or_else(|| job.list_children().ok()?.into_iter().find(is_part))
}

/// The cgroup of a step's task. An extern step numbers it after the node's index in the job.
pub fn find_first_task(step: Cgroup) -> Cgroup {
    // On v1 Slurm kills only the freezer's step cgroup itself. A task cgroup there is the user's.
    if step.has_v1_controller("freezer") {
        return step;
    }
    let parse_index = |task: &Cgroup| task.get_name().strip_prefix("task_")?.parse::<u32>().ok();
    let tasks = step
        .list_children()
        .unwrap_or_default()
        .into_iter()
        .filter(|task| parse_index(task).is_some());
    tasks.min_by_key(parse_index).unwrap_or(if step.is_v2() {
        step.child("task_special")
    } else {
        step
    })
}

/// Removes an ended job's cgroup, and on v1 its owner's, if they are empty.
pub fn remove_job_cgroup(job: &Cgroup) {
    // slurmstepd holds this lock while it builds a new job's cgroups.
    let top = if job.is_v2() { job.parent() } else { job.get_root() };
    let Ok(lock) = File::open(top.path) else { return };
    let deadline = Deadline::after(Duration::from_millis(200));
    while lock.try_lock().is_err() {
        if deadline.is_expired() {
            return;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    if std::fs::remove_dir(&job.path).is_ok() && !job.is_v2() {
        let _ = std::fs::remove_dir(job.parent().path);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::tests::get_recorded_value;
    use super::*;

    fn create_cgroup(path: &str) -> Cgroup {
        Cgroup { hierarchy: String::new(), path: path.into() }
    }

    #[test]
    fn login_target_depends_on_the_step_and_not_on_the_job_cgroup_name() {
        for (step, name, expected, own) in [
            (Step::Extern, "step_extern", "/cg/s5K1KKYAYG5D00/step_extern/user", false),
            (Step::Batch, "step_batch", "/cg/s5K1KKYAYG5D00/step_batch/user/task_special", false),
            (Step::Numbered(3), "step_3+1", "/cg/s5K1KKYAYG5D00/logins", true),
        ] {
            let layout = Layout::find(
                vec![create_cgroup(&format!("/cg/s5K1KKYAYG5D00/{name}/slurm"))],
                step,
            );
            let target = layout.unwrap().find_login_target(false);
            assert_eq!(target.managed, [create_cgroup(expected)]);
            assert_eq!((target.is_own(&create_cgroup(expected)), target.unmanaged), (own, vec![]));
            let job = find_job_above_logins(&create_cgroup(expected));
            assert_eq!(job, (step != Step::Batch).then(|| create_cgroup("/cg/s5K1KKYAYG5D00")));
        }
    }

    #[test]
    fn login_target_contains_the_recorded_tasks_of_26_05() {
        let root = tempfile::tempdir().unwrap();
        let cgroup = |label| {
            create_cgroup(&format!("{}{}", root.path().display(), get_recorded_value(label)))
        };
        for (step, daemon, task) in [
            (Step::Extern, "extern daemon", "extern login"),
            (Step::Batch, "batch daemon", "batch task"),
        ] {
            std::fs::create_dir_all(cgroup(task).path).unwrap();
            let target = Layout::find(vec![cgroup(daemon)], step).unwrap().find_login_target(false);
            assert!(target.managed[0].contains(&cgroup(task)), "{target:?}");
        }
    }

    #[test]
    fn stepd_outside_a_job_has_no_layout() {
        for path in ["/cg/slurmstepd.scope/system", "/cg/system.slice/slurmd.service", "/cg/slurm"]
        {
            assert!(Layout::find(vec![create_cgroup(path)], Step::Batch).is_none(), "{path}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn first_task_has_the_lowest_index(
            numbers in prop::collection::btree_set(0..200_u32, 1..5), other in "task_[a-z]{0,7}|[0-9]",
        ) {
            let directory = tempfile::tempdir().unwrap();
            let step = create_cgroup(directory.path().to_str().unwrap());
            let tasks: Vec<_> = numbers.iter().map(|number| format!("task_{number}")).collect();
            for name in tasks.iter().chain([&other]) {
                std::fs::create_dir(directory.path().join(name)).unwrap();
            }
            prop_assert_eq!(find_first_task(step.clone()), step.child(&tasks[0]));
        }
    }
}
