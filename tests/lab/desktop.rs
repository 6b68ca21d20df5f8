//! An XFCE desktop under TigerVNC, on display 1.

use std::path::Path;

use crate::{Node, run_command};

/// The command that starts the desktop.
pub const START_COMMAND: &str = "vncserver :1 -geometry 1024x640 -xstartup /usr/bin/startxfce4";

/// A command that runs an X client as root, outside the user's logins.
fn format_x_command(user: &str, client: &str) -> String {
    format!("DISPLAY=:1 XAUTHORITY=~{user}/.Xauthority {client}")
}

pub fn wait_for_window(node: &Node, user: &str, title: &str) {
    node.wait_until(&format!("{} | grep -F '{title}'", format_x_command(user, "wmctrl -l")));
}

pub fn wait_for_desktop(node: &Node, user: &str) {
    wait_for_window(node, user, "xfce4-panel");
    wait_for_window(node, user, "Desktop");
}

/// Opens a terminal with the desktop's own keyboard shortcut, types a line in it and waits for
/// that line to finish. Returns the pid of the terminal's shell.
pub fn type_in_new_terminal(node: &Node, user: &str, line: &str) -> String {
    // Disable auto-repeat, which a slow guest triggers.
    node.run_as_root(&format_x_command(user, "sh -c 'xset r off; xdotool key ctrl+alt+t'"));
    wait_for_window(node, user, "Terminal");
    node.wait_until(&format!("pgrep -x bash -P $(pgrep -d, -u {user} -x xfce4-terminal)"));
    let keys = Node::quote_shell(&format!("{line}; echo $$ >~/.typed\n"));
    node.run_as_root(&format_x_command(user, &format!("xdotool type --delay 30 {keys}")));
    node.wait_until(&format!("grep . ~{user}/.typed; rm ~{user}/.typed"))
}

/// Connects as a user would, with a VNC client through an ssh tunnel, and saves what it shows.
pub fn save_screenshot(node: &Node, user: &str, output_path: &Path) {
    let password = format!("root@node:~{user}/.vnc/passwd");
    run_command(node.build_host_command("scp").args([
        "-F",
        "ssh_config",
        "-q",
        &password,
        "vnc-password",
    ]))
    .assert_success();
    let (_tunnel, port) = node.open_tunnel(user, 5901);
    let mut client = node.build_host_command("vncsnapshot");
    client.args(["-quiet", "-passwd", "vnc-password", "-encodings", "raw", "-quality", "85"]);
    run_command(client.arg(format!("127.0.0.1::{port}")).arg(output_path)).assert_success();
}
