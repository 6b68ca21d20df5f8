//! Fuzzy matching of keys against the example file. Only the CLI calls this, so the linker leaves
//! it out of the module and the helper.

use crate::ConfigError;
use crate::parse::get_first_word;

const EXAMPLE: &str = include_str!("../../packaging/pam_nrao_job.toml");
/// Jaro similarities, which range from 0 to 1.
const MIN_SUGGESTION_SIMILARITY: f64 = 0.7;
const MIN_MISSPELLING_SIMILARITY: f64 = 0.85;

/// The error's message, followed by `; try: ` and an example for the most similar key, if any.
pub fn format_with_suggestion(error: &ConfigError) -> String {
    match find_similar_example(error, MIN_SUGGESTION_SIMILARITY) {
        Some(example) => format!("{error}; try: {example}"),
        None => error.to_string(),
    }
}

/// The known key that the error's key equals or is a misspelling of.
pub(crate) fn find_intended_key(error: &ConfigError) -> Option<&'static str> {
    find_similar_example(error, MIN_MISSPELLING_SIMILARITY).map(get_first_word)
}

fn find_similar_example(error: &ConfigError, min_similarity: f64) -> Option<&'static str> {
    let key = error.typed_key.as_ref()?.to_lowercase();
    let scored = list_examples().map(|line| (strsim::jaro(&key, get_first_word(line)), line));
    let (similarity, example) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (similarity > min_similarity).then_some(example)
}

/// The commented-out assignments of the example file.
fn list_examples() -> impl Iterator<Item = &'static str> {
    EXAMPLE.lines().filter_map(|line| line.strip_prefix('#')).filter(|line| !line.starts_with(' '))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse::{NODE_KEYS, SUBMIT_HOST_KEYS};

    #[test]
    fn example_has_exactly_the_known_keys() {
        let mut keys: Vec<_> = list_examples().map(get_first_word).collect();
        keys.dedup();
        assert_eq!(keys, [NODE_KEYS, SUBMIT_HOST_KEYS].concat());
    }
}
