//! Splits a PAM service file into rules, and a rule into its fields.

use nrao_config::options::Options;

use super::control::Control;

pub const MODULE: &str = "pam_nrao_job.so";
pub const SYSTEMD_MODULE: &str = "pam_systemd.so";

/// One line with its continuations. A comment or a blank line has no tokens.
#[derive(Clone)]
pub struct Rule {
    pub line_number: usize,
    pub text: String,
    /// A bracketed field is one token, with its brackets.
    pub tokens: Vec<String>,
}

/// The texts of the rules add up to the whole file.
pub fn parse_rules(file_text: &str) -> Vec<Rule> {
    let (mut rules, mut start, mut end) = (Vec::new(), 0, 0);
    let mut line_number = 1;
    for (index, line) in file_text.split_inclusive('\n').enumerate() {
        end += line.len();
        if !is_continued(line) || end == file_text.len() {
            let text = &file_text[start..end];
            rules.push(Rule { line_number, text: text.into(), tokens: tokenize(text) });
            (start, line_number) = (end, index + 2);
        }
    }
    rules
}

pub fn is_continued(line: &str) -> bool {
    !line.contains('#') && line.trim_end().ends_with('\\')
}

fn tokenize(text: &str) -> Vec<String> {
    let code = text.lines().map(|line| line.split('#').next().unwrap_or_default());
    let is_padding = |c: char| c == '\\' || c.is_whitespace();
    let code = code.map(|line| line.trim_end_matches(is_padding)).collect::<Vec<_>>().join(" ");
    let (mut tokens, mut rest) = (Vec::new(), code.trim());
    while !rest.is_empty() {
        let end = match rest.starts_with('[') {
            true => rest.find(']').map(|index| index + 1),
            false => rest.find(char::is_whitespace),
        };
        let (token, tail) = rest.split_at(end.unwrap_or(rest.len()));
        tokens.push(token.into());
        rest = tail.trim_start();
    }
    tokens
}

impl Rule {
    fn get_token(&self, index: usize) -> &str {
        self.tokens.get(index).map_or("", String::as_str)
    }

    /// `account`, `session`, `@include` and so on.
    pub fn get_type(&self) -> String {
        let token = self.get_token(0);
        token.strip_prefix('-').unwrap_or(token).to_lowercase()
    }

    /// `None` if it is invalid, or the rule includes a file.
    pub fn get_control(&self) -> Option<Control> {
        Control::parse(self.get_token(1))
    }

    pub fn get_module_path(&self) -> &str {
        if self.get_included_file().is_some() { "" } else { self.get_token(2) }
    }

    pub fn get_module_name(&self) -> &str {
        self.get_module_path().rsplit('/').next().unwrap_or_default()
    }

    pub fn get_arguments(&self) -> Vec<&str> {
        let arguments = self.tokens.iter().skip(3);
        arguments.map(|token| token.strip_circumfix('[', ']').unwrap_or(token)).collect()
    }

    pub fn is_own_module(&self) -> bool {
        self.get_module_name() == MODULE
    }

    /// pam_slurm_adopt or pam_slurm.
    pub fn is_slurm_module(&self) -> bool {
        ["pam_slurm_adopt.so", "pam_slurm.so"].contains(&self.get_module_name())
    }

    /// The arguments, as this project's module or pam_slurm_adopt reads them.
    pub fn get_options(&self) -> Options {
        Options::parse(self.get_arguments()).0
    }

    pub fn get_included_file(&self) -> Option<&str> {
        if self.get_type() == "@include" {
            return Some(self.get_token(1));
        }
        (self.is_substack() || self.get_token(1).eq_ignore_ascii_case("include"))
            .then(|| self.get_token(2))
    }

    pub fn is_substack(&self) -> bool {
        self.get_token(1).eq_ignore_ascii_case("substack")
    }

    /// How many of the following rules this one can skip.
    pub fn get_max_jump(&self) -> usize {
        self.get_control().map_or(0, |control| control.get_max_jump())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn spacing_continuations_and_comments_leave_a_rule_the_same(
            gap in "[ \t]{1,2}(\\\\\r?\n[ \t]?)?", end in "( ?#[a-z é\\\\]{0,9})?\r?\n", jump in 1..99_usize,
        ) {
            let action = format!("[success={jump}");
            let words = ["-Session", &action, "default=ok]", "/lib/pam_nrao_job.so", "[a b]", "c"];
            let text = words.join(&gap) + &end;
            let rules = parse_rules(&text.repeat(2));
            prop_assert_eq!(rules.len(), 2);
            for rule in rules {
                prop_assert_eq!((&rule.text, rule.get_arguments()), (&text, vec!["a b", "c"]));
                prop_assert_eq!((&*rule.get_type(), rule.get_max_jump()), ("session", jump));
                prop_assert!(rule.is_own_module());
            }
        }
    }
}
