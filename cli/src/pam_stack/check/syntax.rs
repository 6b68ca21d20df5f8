//! Lines that libpam does not read as their author would.

use std::path::Path;

use nrao_protocol::finding::Finding;

use crate::pam_stack::expand::{Entry, PamFiles};
use crate::pam_stack::parse::{Rule, is_continued, parse_rules};

/// Reports only the first such line in the file.
pub fn find_misread_lines(files: &PamFiles, path: &Path) -> Vec<Finding> {
    let check_rule = |Rule { text, line_number, .. }: Rule| {
        let has_carriage_return =
            text.split('\n').any(|line| line.ends_with('\r') && !line.contains('#'));
        let mut lines = text.lines().rev();
        let last = lines.next().unwrap_or_default();
        let has_dangling_backslash = is_continued(last)
            || (lines.next().is_some()
                && last.split('#').next().unwrap_or_default().trim().is_empty());
        let (problem, fix) = if text.starts_with('\u{feff}') {
            ("libpam does not understand a byte-order mark", "Save the file without one.")
        } else if has_carriage_return {
            ("libpam does not understand CRLF line ends", "Convert the file with dos2unix.")
        } else if has_dangling_backslash {
            ("a backslash here joins this rule to the next", "Remove the backslash.")
        } else {
            return None;
        };
        Some(
            Finding::serious("pam-syntax", problem, fix)
                .with_location(format!("{}:{line_number}", path.display())),
        )
    };
    let rules = parse_rules(&files.read(path).unwrap_or_default());
    rules.into_iter().find_map(check_rule).into_iter().collect()
}

pub fn check_control_syntax(entry: &Entry) -> Option<Finding> {
    let rule = &entry.rule;
    let is_valid =
        rule.is_substack() || (rule.get_control().is_some() && !rule.get_module_path().is_empty());
    let (problem, fix) =
        ("this rule has no valid control field and module", "Correct it: see pam.conf(5).");
    (!is_valid)
        .then(|| Finding::serious("pam-syntax", problem, fix).with_location(entry.get_location()))
}
