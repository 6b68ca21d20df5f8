//! How much memory a job's logins may use. No I/O.

const MEBIBYTE: u64 = 1 << 20;
/// Enough for sshd and a shell.
const MIN_LOGIN_MEMORY: u64 = 8 * MEBIBYTE;

/// In bytes. The two kinds of use leave out what the kernel can reclaim.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    pub job_limit: u64,
    pub free_swap: u64,
    /// Includes `logins_use`.
    pub total_use: u64,
    pub logins_use: u64,
    /// The scheduler ends a job that reaches its limit.
    pub is_oom_fatal: bool,
}

impl MemoryBudget {
    /// What the job's own tasks can grow by until the next check. Where they are small, the logins
    /// may be the job's work, as with MPI over ssh, and get nearly all of its memory.
    pub fn get_margin(self) -> u64 {
        let tasks_use = self.total_use.saturating_sub(self.logins_use);
        let base = if self.is_oom_fatal { self.job_limit } else { tasks_use };
        (base / 50).clamp(16 * MEBIBYTE, 256 * MEBIBYTE)
    }

    fn get_free_memory(self) -> u64 {
        (self.job_limit + self.free_swap).saturating_sub(self.total_use)
    }

    pub fn has_room_for_login(self) -> bool {
        self.get_free_memory() >= self.get_margin() + MIN_LOGIN_MEMORY
    }

    /// What the job's own tasks leave, less the margin. When they grow, logins keep what they
    /// have, up to `previous_limit`.
    pub fn get_login_limit(self, previous_limit: u64) -> u64 {
        let unused = (self.get_free_memory() + self.logins_use).saturating_sub(self.get_margin());
        // At a limit equal to the use, the write itself invokes the OOM killer.
        let kept = (self.logins_use + self.get_margin() / 4).min(previous_limit);
        unused.max(kept).min(self.job_limit)
    }

    /// Whether the job is about to run out of memory that logins hold.
    pub fn is_job_at_risk(self) -> bool {
        self.get_free_memory() < self.get_margin() / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_budget(job_limit: u64, tasks_use: u64, logins_use: u64) -> MemoryBudget {
        let [job_limit, total_use, logins_use] =
            [job_limit, tasks_use + logins_use, logins_use].map(|size| size * MEBIBYTE);
        MemoryBudget { job_limit, free_swap: 0, total_use, logins_use, is_oom_fatal: false }
    }

    #[test]
    fn logins_get_what_the_tasks_leave_and_keep_what_they_have() {
        let get_limit = |budget: MemoryBudget| budget.get_login_limit(u64::MAX) / MEBIBYTE;
        assert_eq!(get_limit(create_budget(300, 170, 5)), 114);
        assert_eq!(get_limit(create_budget(64_000, 1, 5)), 63_983);
        assert_eq!(get_limit(create_budget(64_000, 20_000, 5)), 43_744);
        assert_eq!(
            get_limit(MemoryBudget { is_oom_fatal: true, ..create_budget(64_000, 1, 5) }),
            63_743
        );
        assert_eq!(get_limit(create_budget(300, 195, 95)), 99);
        assert_eq!(create_budget(300, 195, 95).get_login_limit(90 * MEBIBYTE), 90 * MEBIBYTE);
    }

    #[test]
    fn logins_are_refused_before_any_is_killed() {
        let get_state = |tasks_use| {
            let budget = create_budget(400, tasks_use, 10);
            (budget.has_room_for_login(), budget.is_job_at_risk())
        };
        assert_eq!(
            [366, 367, 382, 383].map(get_state),
            [(true, false), (false, false), (false, false), (false, true)]
        );
    }

    #[test]
    fn job_that_can_swap_is_not_full() {
        let budget = MemoryBudget { free_swap: 1 << 30, ..create_budget(400, 395, 5) };
        assert!(budget.has_room_for_login() && !budget.is_job_at_risk());
        assert_eq!(budget.get_login_limit(0), budget.job_limit);
    }
}
