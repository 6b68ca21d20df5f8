//! The built module under real libpam, with a fake helper. The module has no test hooks: each test
//! runs in its own user and mount namespace, with private copies of the paths that the module uses.
#![allow(clippy::unwrap_used)]

mod exemptions;
mod fake_helper;
mod libpam;
mod logging;
mod refusals;
mod roles;
mod sandbox;
mod session;

/// Only the CLI matches misspelled keys against the example file.
#[test]
fn module_does_not_contain_the_example_config() {
    let module = std::fs::read(sandbox::build_module()).unwrap();
    let text = String::from_utf8_lossy(&module);
    assert!(text.contains("exempt_users"));
    assert!(!text.contains("#exempt_users = "));
}
