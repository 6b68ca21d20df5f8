//! The helper's entry point. The same program is its keep-alive process, anchor and device probe.

use std::process::ExitCode;

use nrao_session_helper::daemon;
use nrao_session_helper::system::{devices, keep_alive_process};

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let result = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => daemon::run(),
        ["hold", uid, class] => keep_alive_process::run(uid, class),
        // Keeps a container's cgroup populated, until it is killed with that cgroup.
        ["anchor"] => loop {
            std::thread::park();
        },
        ["probe", cgroup] => devices::run_probe(cgroup),
        ["--version"] => {
            println!("nrao-session-helper {}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        _ => Err("systemd starts this program: run `nrao-job enable`".into()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("nrao-session-helper: {error}");
            ExitCode::FAILURE
        }
    }
}
