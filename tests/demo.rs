//! `make demo`: the product's main path on a fresh node, with each step printed.

use std::thread::sleep;
use std::time::Duration;

use lab::{
    CommandResult, DEBIAN_13, JobRequest, Node, Scheduler, desktop, get_repository_root,
    run_command, slurm,
};

const SHOW_CONFINEMENT: &str = "cat /proc/self/cgroup; nproc; ls -ld $XDG_RUNTIME_DIR";

fn main() {
    let node = Node::boot(DEBIAN_13, lab::Accelerator::detect(), "demo");
    slurm::cancel_all(&node);
    slurm::PLAIN.prepare_node(&node);

    print_step("The admin enables the module", "nrao-job enable");
    print_output(node.try_as_root("nrao-job enable")).assert_success();

    print_step("Without a job, alice is refused", "ssh node");
    print_output(node.run_ssh_as("alice", "true")).assert_fails_with("no running job");

    print_step(
        "She reserves one of two CPUs and GPUs",
        "sbatch --mem=1G --gres=gpu:1 --wrap 'sleep infinity'",
    );
    let request = JobRequest { memory_mb: 1024, gpus: 1, ..JobRequest::default() };
    let job = slurm::PLAIN.start_job(&node, "alice", &request);
    print_output(node.try_as_user("alice", "nrao-job list")).assert_success();

    print_step("Her login is now attached to the job", "ssh node");
    let input_path = node.directory.join("typed");
    std::fs::write(&input_path, "exit\n").expect("a file in the node's directory");
    let input = std::fs::File::open(input_path).expect("the same file");
    let terminal_output =
        run_command(node.build_ssh_command("alice", "-tt").stdin(input)).assert_success();
    println!(
        "{}",
        terminal_output.lines().find(|line| line.starts_with("You are in")).expect("a banner")
    );
    print_step(
        "Her cgroup, CPU count and runtime directory",
        &format!("ssh node '{SHOW_CONFINEMENT}'"),
    );
    print_output(node.run_ssh_as("alice", SHOW_CONFINEMENT)).assert_success();

    print_step(
        "She starts a desktop and logs out",
        &format!("ssh node {}", desktop::START_COMMAND),
    );
    print_output(node.run_ssh_as("alice", desktop::START_COMMAND)).assert_success();
    desktop::wait_for_desktop(&node, "alice");
    println!("Waiting 30 s; logind alone would remove her runtime directory after 10.");
    sleep(Duration::from_secs(30));

    print_step("She reconnects and opens a terminal", "ssh -L 5901:localhost:5901 node");
    desktop::type_in_new_terminal(&node, "alice", &format!("nrao-job list; {SHOW_CONFINEMENT}"));
    desktop::save_screenshot(&node, "alice", &get_repository_root().join("dist/demo.jpg"));
    println!("The VNC client's view is in dist/demo.jpg");

    if node.is_kept() {
        let ssh = format!("ssh -F {}", node.get_ssh_config_path().display());
        println!("\nThe node is still up, with alice's job and desktop (VNC password: lab-vnc).");
        println!("  {ssh} -L 5901:localhost:5901 alice@node\n  {ssh} root@node poweroff");
        return;
    }
    print_step(
        "The job ends, which stops the desktop and removes the runtime directory",
        "scancel",
    );
    slurm::PLAIN.cancel_job(&node, &job);
    node.wait_until("! pgrep -u alice && test ! -e /run/user/$(id -u alice)");
    print_output(node.run_ssh_as("alice", "true")).assert_fails_with("no running job");
}

fn print_step(title: &str, command: &str) {
    println!("\n== {title}\n$ {command}");
}

fn print_output(result: CommandResult) -> CommandResult {
    print!("{}{}", result.stdout, result.stderr);
    result
}
