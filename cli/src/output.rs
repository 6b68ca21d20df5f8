//! Results as text or as JSON.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

pub fn print(json: bool, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
    let text = match json {
        true => serde_json::to_string_pretty(value)? + "\n",
        false => escape_control_characters(&text()),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// Ignores a failed write, as to a log on a full disk, so that the command continues.
pub fn print_stderr(message: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escape_control_characters(&message.to_string()));
}

/// Names and schedulers' messages are untrusted, and must not send escape sequences to a terminal.
fn escape_control_characters(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "?")
}

pub fn format_table<const N: usize>(
    headers: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let lines: Vec<_> = [headers.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0)
    });
    let format_line = |cells: &[String; N]| {
        // `format!` panics on a width over 65535, and a scheduler's message can be that long.
        let pad = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width + 2 - cell.chars().count())
        };
        let padded = cells.iter().zip(widths).map(pad);
        padded.collect::<String>().trim_end().replace('\n', "?") + "\n"
    };
    lines.iter().map(format_line).collect()
}

pub fn format_optional(cell: Option<impl ToString>) -> String {
    cell.map_or("-".into(), |cell| cell.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_aligned_at_any_width() {
        let long = "é".repeat(70_000);
        let expected = format!("A{}B\n{long}  x?y\n", " ".repeat(70_001));
        assert_eq!(format_table(["A", "B"], [[long, "x\ny".into()]].into_iter()), expected);
    }
}
