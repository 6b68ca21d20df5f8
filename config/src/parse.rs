//! Reads the configuration files, so that an invalid statement affects only its own key.

use std::path::Path;
use std::{fs, io};

use nrao_protocol::paths::{CONFIG, CONFIG_DROP_IN_DIRECTORY, RootDirectory};
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use crate::ConfigError;

pub const EXEMPTION_KEYS: [&str; 2] = ["exempt_users", "exempt_groups"];
pub const NODE_KEYS: &[&str] = &[
    "exempt_users",
    "exempt_groups",
    "timeout_seconds",
    "source_timeout_seconds",
    "pass_variables",
    "manager_memory_percent",
    "reap_folders",
    "reap_dry_run",
    "slurm_conf",
    "idle_cpu_percent",
    "idle_after",
    "idle_command",
    "desktop_command",
    "log_level",
];
pub const SUBMIT_HOST_KEYS: &[&str] = &[
    "scheduler",
    "partition",
    "default_time",
    "longest_time",
    "mail_domain",
    "shapes",
    "default_shape",
];

/// The keys of one kind of host. Nodes and submit hosts can share the same files.
pub trait Schema: DeserializeOwned {
    const KEYS: &[&str];
    /// The other kind's keys. Their values are not deserialized, and their errors are dropped.
    const SKIPPED_KEYS: &[&str];
}

/// Returns the valid statements of all files as one table, and the errors. A missing file is empty.
pub fn read_files<S: Schema>(root: &RootDirectory) -> (Table, Vec<ConfigError>) {
    let entries =
        fs::read_dir(root.resolve(CONFIG_DROP_IN_DIRECTORY)).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    paths.sort();
    let (mut table, mut errors) = (Table::new(), Vec::new());
    for path in [&root.resolve(CONFIG)].into_iter().chain(&paths) {
        match fs::read(path) {
            Ok(bytes) => {
                let text = String::from_utf8_lossy(&bytes);
                merge_tables(&mut table, parse_file::<S>(&text, path, &mut errors));
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => errors.push(ConfigError::from_read_error(path, &cause)),
        }
    }
    errors.retain(|error| error.known_key.is_none_or(|key| S::KEYS.contains(&key)));
    (table, errors)
}

pub fn deserialize_table<S: Schema>(table: &Table) -> Result<S, toml::de::Error> {
    let mut table = table.clone();
    for skipped_key in S::SKIPPED_KEYS {
        // A line appended after `[shapes.small]` belongs to that table, and would go unnoticed.
        if table.remove(*skipped_key).is_some_and(|value| has_nested_key(&value, S::KEYS)) {
            return Err(serde::de::Error::custom("a top-level key is inside a table"));
        }
    }
    table.try_into()
}

/// A nested table, such as a shape, may have any name.
fn has_nested_key(value: &Value, keys: &[&str]) -> bool {
    value.as_table().into_iter().flatten().any(|(key, value)| match value {
        Value::Table(_) => has_nested_key(value, keys),
        _ => keys.contains(&key.as_str()),
    })
}

/// A later value replaces an earlier one, except that tables and exemptions are merged.
pub fn merge_tables(earlier: &mut Table, later: Table) {
    for (key, value) in later {
        match (earlier.get_mut(&key), value) {
            (Some(Value::Table(table)), Value::Table(additions)) => merge_tables(table, additions),
            (Some(Value::Array(names)), Value::Array(additions))
                if EXEMPTION_KEYS.contains(&&*key) =>
            {
                names.extend(additions);
            }
            (_, value) => drop(earlier.insert(key, value)),
        }
    }
}

/// Returns the valid statements, and appends an error for each other one.
fn parse_file<S: Schema>(text: &str, path: &Path, errors: &mut Vec<ConfigError>) -> Table {
    let parse_and_validate = |text: &str| {
        text.parse::<Table>().and_then(|table| deserialize_table::<S>(&table).map(|_| table))
    };
    if let Ok(table) = parse_and_validate(text) {
        return table;
    }
    let (mut table, mut header) = (Table::new(), "");
    let (mut accepted_text, mut file_errors) = (String::new(), Vec::new());
    // With CR alone as the line end, a first comment would hide the whole file.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let lines: Vec<_> = text.trim_start_matches('\u{feff}').lines().collect();
    for (line_number, statement) in split_statements(&lines) {
        let first_line = statement.first().copied().unwrap_or_default();
        let is_header = first_line.trim_start().starts_with('[');
        let statement = statement.join("\n") + "\n";
        let in_table = if is_header { statement.clone() } else { format!("{header}\n{statement}") };
        if is_header {
            header = first_line.trim();
        }
        // Only the statements together show a duplicate key.
        let result = parse_and_validate(&in_table).and_then(|parsed| {
            merge_tables(&mut table, parsed);
            (accepted_text.clone() + &statement).parse::<Table>()
        });
        match result {
            Ok(_) => accepted_text += &statement,
            Err(cause) => {
                let location = format!("{}, line {line_number}", path.display());
                let string_values =
                    in_table.parse().ok().map(|table| list_strings(&Value::Table(table)));
                let error = create_error(&cause, &location, first_line, header);
                file_errors.push(ConfigError { string_values, ..error });
            }
        }
    }
    let valid_keys: Vec<_> = table.keys().cloned().collect();
    let add_valid_keys = |error| ConfigError { valid_keys: valid_keys.clone(), ..error };
    errors.extend(file_errors.into_iter().map(add_valid_keys));
    table
}

/// The strings in `value`, at any depth.
pub fn list_strings(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(values) => values.iter().flat_map(list_strings).collect(),
        Value::Table(table) => table.values().flat_map(list_strings).collect(),
        _ => Vec::new(),
    }
}

/// Each statement with the number of its first line. A valid one ends as soon as it parses, so that
/// an invalid line after it does not become part of it.
fn split_statements<'a>(lines: &'a [&'a str]) -> Vec<(usize, &'a [&'a str])> {
    let is_start = |line: &&str| {
        let code = line.split('#').next().unwrap_or_default().trim_start();
        code.starts_with('[') || code.contains('=')
    };
    let (mut statements, mut rest) = (Vec::new(), lines);
    while !rest.is_empty() {
        let max_length = 1 + rest.iter().skip(1).take_while(|line| !is_start(line)).count();
        let parses = |&length: &usize| {
            rest.get(..length).is_some_and(|lines| lines.join("\n").parse::<Table>().is_ok())
        };
        let (statement, tail) = rest.split_at((1..max_length).find(parses).unwrap_or(max_length));
        let code = statement.first().map_or("", |line| line.trim_start());
        if !code.is_empty() && !code.starts_with('#') {
            statements.push((lines.len() - rest.len() + 1, statement));
        }
        rest = tail;
    }
    statements
}

/// `header` is the last table header up to `line`, or empty.
fn create_error(cause: &toml::de::Error, location: &str, line: &str, header: &str) -> ConfigError {
    let is_inside_table = !header.is_empty() && line.trim() != header;
    let (known_key, typed_key, cause) = match find_known_key(get_first_word(line)) {
        Some(key) if is_inside_table => (
            Some(key),
            None,
            format!("{key} must come before {header}, or it belongs to that table"),
        ),
        _ => {
            let key = get_first_word(if header.is_empty() { line } else { header });
            // serde appends the list of all keys, which is too long for a log line.
            let cause = cause.message().split(", expected one of").next().unwrap_or_default();
            (find_known_key(key), Some(key.into()), cause.into())
        }
    };
    let message = format!("{location}: {cause}");
    ConfigError { message, known_key, typed_key, string_values: None, valid_keys: Vec::new() }
}

fn find_known_key(key: &str) -> Option<&'static str> {
    NODE_KEYS.iter().chain(SUBMIT_HOST_KEYS).copied().find(|known_key| *known_key == key)
}

pub fn get_first_word(line: &str) -> &str {
    let is_separator = |c: char| !c.is_alphanumeric() && c != '_' && c != '-';
    line.split(is_separator).find(|word| !word.is_empty()).unwrap_or_default()
}
