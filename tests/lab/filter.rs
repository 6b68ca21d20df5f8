//! The `ONLY=` filter of scenarios and benchmark parts.

/// Comma-separated words. A name is selected if it contains one of them, or if there is none.
#[derive(Debug)]
pub struct NameFilter(Vec<String>);

impl NameFilter {
    /// Fails if a word of `text` is empty or selects none of `names`.
    pub fn parse(text: &str, names: &[&str]) -> Result<Self, String> {
        if text.is_empty() {
            return Ok(Self(Vec::new()));
        }
        let is_unmatched =
            |word: &&str| word.is_empty() || !names.iter().any(|name| name.contains(word));
        let unmatched: Vec<_> = text.split(',').filter(is_unmatched).collect();
        if unmatched.is_empty() {
            Ok(Self(text.split(',').map(String::from).collect()))
        } else {
            Err(format!("ONLY={text}: no name matches {unmatched:?}"))
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|word| name.contains(word))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 3] = ["ssh", "floors", "crowd"];

    #[test]
    fn words_select_the_names_that_contain_them() {
        for (text, expected) in [("", [true; 3]), ("floor,ssh", [true, true, false])] {
            let filter = NameFilter::parse(text, &NAMES).unwrap();
            assert_eq!(NAMES.map(|name| filter.matches(name)), expected);
        }
    }

    #[test]
    fn unmatched_and_empty_words_are_named_in_the_error() {
        let error = NameFilter::parse("ssh,crowed,", &NAMES).unwrap_err();
        assert_eq!(error, r#"ONLY=ssh,crowed,: no name matches ["crowed", ""]"#);
    }
}
