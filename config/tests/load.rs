//! Loads configuration files from a temporary root directory.
#![allow(clippy::unwrap_used)]

use std::fs;

use nrao_config::node::{HelperLogLevel, LoadedConfig, NodeConfig};
use nrao_config::submit::{Fraction, SubmitConfig};
use nrao_config::suggest::format_with_suggestion;
use nrao_config::units::Seconds;
use nrao_protocol::ids::SchedulerKind;
use nrao_protocol::paths::{CONFIG, LAST_GOOD_CONFIG, RootDirectory};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const EXAMPLE: &str = include_str!("../../packaging/pam_nrao_job.toml");
const DROP_IN: &str = "/etc/security/pam_nrao_job.d/site.toml";
const EXEMPTIONS: &str = "exempt_users = [\n  'ann', # lead\n]\nexempt_groups = ['ops']\n";
/// Has keys for submit hosts, which a stored file may contain.
const LAST_GOOD: &str = r#"{"exempt_users":["ann"],"reap_folders":["/tmp"],"scheduler":"slurm",
    "shapes":{"small":{"cpus":2}},"timeout_seconds":7}"#;

fn load_files<T>(files: &[(&str, &str)], load: impl FnOnce(&RootDirectory) -> T) -> T {
    let directory = tempfile::tempdir().unwrap();
    let root = RootDirectory::new(directory.path());
    for (path, text) in files {
        fs::create_dir_all(root.resolve(path).parent().unwrap()).unwrap();
        fs::write(root.resolve(path), text).unwrap();
    }
    load(&root)
}

fn load_with_last_good(text: &str) -> NodeConfig {
    load_files(&[(CONFIG, text), (LAST_GOOD_CONFIG, LAST_GOOD)], LoadedConfig::load).config
}

/// The error is the CLI's message, from the line number on.
fn parse_node_config(text: &str) -> Result<NodeConfig, String> {
    let LoadedConfig { config, errors, .. } = load_files(&[(CONFIG, text)], LoadedConfig::load);
    let Some(error) = errors.first() else { return Ok(config) };
    assert!(!error.to_string().contains("try:"), "{error}");
    Err(format_with_suggestion(error).split_once(&format!("{CONFIG}, ")).unwrap().1.into())
}

fn parse_submit_config(text: &str) -> Result<SubmitConfig, String> {
    load_files(&[(CONFIG, text)], SubmitConfig::load).map_err(|error| error.to_string())
}

#[test]
fn error_in_another_key_keeps_the_exemptions() {
    for invalid in [
        "timeout_seconds = 0",
        "timeout_seconds: 5",
        "timeot_seconds = 5",
        "not toml",
        "slurm_conf = \"/etc",
        "slurm_conf = \"\"\"/etc",
        "pass_variables = [\n'A',",
        "reap_dry_run = true\nreap_dry_run = false",
    ] {
        for text in [format!("{invalid}\n{EXEMPTIONS}"), format!("{EXEMPTIONS}{invalid}")] {
            let loaded = load_files(&[(CONFIG, &text)], LoadedConfig::load);
            assert_eq!(loaded.config.exempt_users, ["ann"], "{text}");
            assert_eq!(loaded.config.exempt_groups, ["ops"], "{text}");
            assert_eq!(loaded.errors.len(), 1, "{text}");
            assert_eq!(loaded.serialize_if_valid(), None);
        }
    }
}

#[test]
fn invalid_submit_host_value_affects_only_submit_hosts() {
    for invalid in
        ["scheduler = 'pbs'", "default_time = 1d", "shapes.a = { cpu = 1 }", "[shapes.a]\ncpu = ["]
    {
        let text = format!("{EXEMPTIONS}{invalid}");
        assert_eq!(parse_node_config(&text).unwrap().exempt_users, ["ann"]);
        assert!(parse_submit_config(&text).unwrap_err().contains(", line "), "{invalid}");
    }
}

#[test]
fn invalid_or_misspelled_node_key_does_not_affect_submit_hosts() {
    for invalid in ["timeout_seconds = 0", "exempt_users = [ann]", "exempt_user = ['ann']"] {
        let config = parse_submit_config(&format!("{invalid}\nscheduler = 'Condor'")).unwrap();
        assert_eq!(config.scheduler, Some(SchedulerKind::HtCondor));
    }
}

#[test]
fn misspelled_submit_host_key_is_an_error_on_both_kinds_of_host() {
    let text = "partiton = 'a'";
    assert!(parse_submit_config(text).unwrap_err().ends_with("unknown field `partiton`"));
    let expected = r#"line 1: unknown field `partiton`; try: partition = "interactive""#;
    assert_eq!(parse_node_config(text).unwrap_err(), expected);
}

#[test]
fn node_key_after_a_table_header_is_reported() {
    let text = "[shapes.a]\ncpus = 1\nexempt_users = ['bob']";
    let error = parse_node_config(text).unwrap_err();
    assert!(error.starts_with("line 3: exempt_users must come before [shapes.a]"), "{error}");
    assert_eq!(load_with_last_good(text).exempt_users, ["ann"]);
    assert_eq!(parse_node_config("[shapes.log_level]\ncpus = 1"), Ok(NodeConfig::default()));
}

#[test]
fn last_good_value_replaces_only_a_key_that_an_error_may_hide() {
    let get_users = |text: &str| load_with_last_good(text).exempt_users;
    assert_eq!(get_users("exempt_users = ['ann', bob]"), ["ann"]);
    assert_eq!(get_users("exempt_user = ['ann']"), ["ann"]);
    assert_eq!(get_users("timout_seconds = 5"), [""; 0]);
    assert_eq!(get_users("partiton = 'x'"), [""; 0]);
    assert_eq!(get_users("exempt_user = ['anna', 'bob']"), [""; 0]);
    assert_eq!(get_users("[exempt]\nusers = 'ann'"), ["ann"]);
    assert_eq!(get_users("exempt users = ['ann']"), ["ann"]);
    assert_eq!(get_users("timeout_seconds: 5"), [""; 0]);
    assert_eq!(get_users("exempt_users = ['bob']\ntypo = 1"), ["bob"]);
    assert_eq!(get_users("timeout_seconds = 0"), [""; 0]);
    assert_eq!(get_users(""), [""; 0]);
    assert_eq!(load_with_last_good("timeout_seconds = 0").get_timeout().as_secs(), 7);
}

#[test]
fn serialized_config_serves_as_last_good() {
    let valid = load_files(&[(CONFIG, EXEMPTIONS)], LoadedConfig::load);
    let json = String::from_utf8(valid.serialize_if_valid().unwrap()).unwrap();
    let files = [(CONFIG, "not toml"), (LAST_GOOD_CONFIG, &json)];
    assert_eq!(load_files(&files, LoadedConfig::load).config, valid.config);
}

#[test]
fn drop_in_does_not_hide_a_misspelled_exemption_in_another_file() {
    let files = [
        (CONFIG, "exempt_user = ['ann']"),
        (DROP_IN, "exempt_users = ['bob']"),
        (LAST_GOOD_CONFIG, LAST_GOOD),
    ];
    assert_eq!(load_files(&files, LoadedConfig::load).config.exempt_users, ["ann", "bob"]);
}

#[test]
fn unknown_key_does_not_restore_an_exemption_removed_from_another_file() {
    let last_good = r#"{"exempt_users":["ann","bob","eve"],"exempt_groups":["ops"]}"#;
    let load = |text| {
        let drop_in = "exempt_users = ['bob']";
        let files = [(CONFIG, text), (DROP_IN, drop_in), (LAST_GOOD_CONFIG, last_good)];
        load_files(&files, LoadedConfig::load)
    };
    for (text, users, groups) in [
        ("timout_seconds = 5", &["bob"][..], &[][..]),
        ("exempt_user = ['ann']", &["ann", "bob"], &[]),
        ("exempt_group = ['ops']", &["bob"], &["ops"]),
        ("not toml", &["ann", "eve", "bob"], &["ops"]),
    ] {
        let LoadedConfig { config, restored_exemptions, .. } = load(text);
        assert_eq!(config.exempt_users, users, "{text}");
        assert_eq!(config.exempt_groups, groups, "{text}");
        assert_eq!(restored_exemptions.len(), users.len() + groups.len() - 1, "{text}");
    }
}

#[test]
fn unreadable_file_restores_all_exemptions() {
    let files = [(&*format!("{DROP_IN}/file"), ""), (LAST_GOOD_CONFIG, LAST_GOOD)];
    assert_eq!(load_files(&files, LoadedConfig::load).config.exempt_users, ["ann"]);
}

#[test]
fn any_error_disables_the_reaper() {
    let valid = "reap_folders = ['/tmp']\n";
    assert_eq!(load_with_last_good(valid).reap_directories.len(), 1);
    for invalid in ["reap_dry_run = 'true'", "reap_dryrun = true"] {
        assert_eq!(load_with_last_good(&format!("{valid}{invalid}")).reap_directories, []);
        assert_eq!(load_with_last_good(invalid).reap_directories, []);
    }
}

#[test]
fn drop_in_adds_exemptions_and_replaces_other_values() {
    let files = [
        (CONFIG, "exempt_users = ['ann']\npass_variables = ['A']"),
        (DROP_IN, "exempt_users = ['bob']\npass_variables = ['B']"),
    ];
    let expected = parse_node_config("exempt_users = ['ann', 'bob']\npass_variables = ['B']");
    assert_eq!(load_files(&files, LoadedConfig::load).config, expected.unwrap());
}

#[test]
fn example_loads_with_every_line_uncommented() {
    let default = NodeConfig::default();
    assert_eq!(parse_node_config(EXAMPLE).unwrap(), default);
    let text = EXAMPLE.replace("\n#", "\n").replace("\n ", "\n#");
    let node = parse_node_config(&text).unwrap();
    assert_eq!(node.exempt_groups, ["sudo"]);
    assert_eq!(node.get_timeout(), default.get_timeout());
    assert_eq!(node.get_source_timeout(), default.get_source_timeout());
    assert_eq!(node.get_idle_cpu_fraction(), default.get_idle_cpu_fraction());
    assert_eq!(node.get_manager_memory_percent(), default.get_manager_memory_percent());
    assert_eq!(node.log_level, default.log_level);
    let submit = parse_submit_config(&text).unwrap();
    assert_eq!(submit.max_time, Some(Seconds(14 * 86400)));
    assert_eq!(submit.shapes["node"].node, Some(Fraction(1.0)));
}

#[test]
fn log_level_is_case_insensitive() {
    assert_eq!(parse_node_config("log_level = 'DEBUG'").unwrap().log_level, HelperLogLevel::Debug);
}

#[test]
fn carriage_return_alone_ends_a_line() {
    let text = format!("# admins\n{EXEMPTIONS}");
    assert_eq!(parse_node_config(&text.replace('\n', "\r")), parse_node_config(&text));
}

#[test]
fn byte_order_mark_and_crlf_are_accepted() {
    let text = "\u{feff}# admins\r\n\texempt_users\t=\t['ann', ] # and no more\r\n";
    assert_eq!(parse_node_config(text).unwrap().exempt_users, ["ann"]);
}

#[test]
fn error_has_the_line_the_cause_and_a_suggestion() {
    for (text, cause) in [
        ("Exempt_Users = []", "unknown field `Exempt_Users`"),
        ("exempt-user = []", "unknown field `exempt-user`"),
        ("exempt_users = 'ann'", "invalid type: string \"ann\", expected a sequence"),
    ] {
        let expected = format!(r#"line 2: {cause}; try: exempt_users = ["ansible"]"#);
        assert_eq!(parse_node_config(&format!("\n{text}")).unwrap_err(), expected);
    }
}

#[test]
fn invalid_values_are_rejected() {
    let assert_rejected = |text: String, expected: &str| {
        let error = parse_node_config(&text).unwrap_err();
        assert!(error.contains(expected), "{text}: {error}");
    };
    for path in ["tmp", "", "/", "/tmp/..", "/home"] {
        assert_rejected(format!("reap_folders = ['/tmp', '{path}']"), "must be absolute paths");
    }
    for (name, expected) in
        [("SLURM_*", "variable names"), ("SLURM_PROCID", "a task"), ("LD_PRELOAD", "for sshd")]
    {
        assert_rejected(format!("pass_variables = ['{name}']"), expected);
    }
    for seconds in ["0", "-1", "nan", "1e99"] {
        assert_rejected(format!("timeout_seconds = {seconds}"), "must be from 1 to 60 seconds");
    }
    assert_rejected("log_level = 'trace'".into(), "must be error, warn, info or debug");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn root_and_home_are_never_reap_directories(path in "(/{1,2}(home|tmp|\\.|\\.\\.)){0,4}/?") {
        let names: Vec<_> = path.split('/').filter(|name| !["", "."].contains(name)).collect();
        let is_safe = names.first() == Some(&"tmp") && !names.contains(&"..");
        prop_assert_eq!(parse_node_config(&format!("reap_folders = ['{path}']")).is_ok(), is_safe);
    }

    #[test]
    fn line_number_counts_blank_and_comment_lines(prefix in "([ \t]{0,2}(#[a=é]{0,9})?\r?\n){0,6}") {
        let error = parse_node_config(&format!("{prefix}timeout_seconds = 0")).unwrap_err();
        let expected = format!("line {}:", prefix.lines().count() + 1);
        prop_assert!(error.starts_with(&expected), "{}", error);
    }
}
