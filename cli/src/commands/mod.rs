//! The command line, and one module per subcommand.

mod disable;
mod doctor;
mod enable;
mod explain;
mod extend;
mod free;
mod generate;
mod keep;
mod list;
mod pin;
mod release;
mod repair_sockets;
mod reserve;
mod status;
mod upgrade;
mod vnc;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use nrao_config::units::Seconds;
use nrao_protocol::ids::SchedulerKind;

use crate::backend::{parse_job_id, parse_safe_token};
use crate::reservation::SubmitContext;
use crate::reservation::request::ReserveArgs;
use crate::system::Host;

/// Log in to the nodes that your jobs run on, inside those jobs
#[derive(Parser)]
#[command(name = "nrao-job", version)]
pub struct Cli {
    /// For tests: the root directory of the files that `Host::resolve` locates
    #[arg(long, hide = true)]
    root_directory: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Reserve a part of a node to log in to
    Reserve {
        #[command(flatten)]
        args: ReserveArgs,
        /// Show progress, and return when a login will work
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// List your reservations
    Status(CommonArgs),
    /// End a reservation, and all that runs in it
    Release {
        /// Needed if you have several
        #[arg(value_parser = parse_job_id)]
        job: Option<String>,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Lengthen a reservation
    Extend {
        /// As `status` shows it
        #[arg(value_parser = parse_job_id)]
        job: String,
        /// By how much, such as 7d
        time: Seconds,
        #[command(flatten)]
        common: CommonArgs,
    },
    /// Start or find a desktop in a reservation, making one if need be
    Vnc(vnc::VncArgs),
    /// Show what is free on each node, and which shapes would start there now
    Free(CommonArgs),
    /// Show the jobs on this node: all of them for root, your own otherwise
    List(FormatArgs),
    /// Send your next logins to this node to one of your jobs, until it ends
    Use {
        /// As `list` shows it; `slurm:12` or `htcondor:12.0` where that is not enough
        #[arg(required_unless_present = "clear")]
        job: Option<String>,
        /// Go back to the newest job
        #[arg(long, conflicts_with = "job")]
        clear: bool,
    },
    /// Say what a login to this node would get now, and why
    Explain {
        /// Yourself, if left out
        user: Option<String>,
        #[command(flatten)]
        format: FormatArgs,
    },
    /// Check this node. Exits with 3 for warnings, and with 4 for a serious finding
    Doctor(FormatArgs),
    /// Start the helper and add the module to the PAM stacks of sshd, su, sudo, cron and at
    Enable(enable::EnableArgs),
    /// Take the module out of the PAM stacks; running jobs keep their runtime directories
    Disable,
    /// What the packages run after an upgrade
    #[command(hide = true)]
    Upgrade,
    /// What the packages run after restarting the helper
    #[command(hide = true)]
    RepairSockets,
    /// What a reservation's job runs
    #[command(hide = true)]
    Keep {
        #[arg(value_parser = parse_safe_token)]
        mail: Option<String>,
    },
    /// Write the manual pages and shell completions into a directory
    #[command(hide = true)]
    Generate { output_directory: PathBuf },
}

#[derive(clap::Args)]
struct FormatArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The options of every command for reservations.
#[derive(clap::Args)]
struct CommonArgs {
    /// slurm or htcondor; by default the site's setting, or the one that is installed
    #[arg(long)]
    scheduler: Option<SchedulerKind>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl CommonArgs {
    fn load_context(&self, host: &Host) -> Result<SubmitContext> {
        SubmitContext::load(host, self.scheduler)
    }
}

impl Cli {
    /// Omits `--root-directory`, since clap_complete also completes hidden options.
    fn build_documented_command() -> clap::Command {
        let command = Self::command();
        clap::Command::new("nrao-job")
            .version(env!("CARGO_PKG_VERSION"))
            .about(command.get_about().cloned().unwrap_or_default())
            .subcommand_required(true)
            .subcommands(command.get_subcommands().cloned())
    }

    pub fn run(self) -> Result<ExitCode> {
        let host =
            &self.root_directory.map(Host::with_root_directory).transpose()?.unwrap_or_default();
        match self.command {
            Command::Reserve { args, wait, common } => reserve::run(host, &args, wait, &common)?,
            Command::Status(common) => status::run(host, &common)?,
            Command::Release { job, common } => release::run(host, job.as_deref(), &common)?,
            Command::Extend { job, time, common } => extend::run(host, &job, time, &common)?,
            Command::Vnc(args) => vnc::run(host, &args)?,
            Command::Free(common) => free::run(host, &common)?,
            Command::Keep { mail } => keep::run(host, mail.as_deref()),
            Command::List(format) => list::run(host, format.json)?,
            Command::Use { job, .. } => pin::run(host, job)?,
            Command::Explain { user, format } => explain::run(host, user, format.json)?,
            Command::Doctor(format) => return doctor::run(host, format.json),
            Command::Enable(args) => enable::run(host, &args)?,
            Command::Disable => disable::run(host)?,
            Command::Upgrade => upgrade::run(host)?,
            Command::RepairSockets => repair_sockets::run(host)?,
            Command::Generate { output_directory } => {
                generate::run(Self::build_documented_command(), &output_directory)?
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
