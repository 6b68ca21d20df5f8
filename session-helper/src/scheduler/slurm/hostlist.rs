//! Expands Slurm's hostlists, such as `login,rack[1-2]n[01-40,50]`.

/// Far beyond any cluster, so that a mistyped range cannot exhaust the helper's memory.
const MAX_NAMES: usize = 200_000;
const MAX_NAME_BYTES: usize = 255;
const MAX_BRACKET_COUNT: usize = 8;

pub fn expand_hostlist(list: &str) -> Vec<String> {
    let mut is_in_brackets = false;
    let patterns = list.split(|c| {
        is_in_brackets = c == '[' || (is_in_brackets && c != ']');
        c == ',' && !is_in_brackets
    });
    patterns
        .filter(|pattern| !pattern.is_empty() && pattern.matches('[').count() <= MAX_BRACKET_COUNT)
        .flat_map(expand_pattern)
        .take(MAX_NAMES)
        .collect()
}

pub fn has_host(list: &str, name: &str) -> bool {
    find_host_index(list, name).is_some()
}

pub fn find_host_index(list: &str, name: &str) -> Option<usize> {
    expand_hostlist(list).iter().position(|listed| listed.eq_ignore_ascii_case(name))
}

fn expand_pattern(pattern: &str) -> Vec<String> {
    let parts =
        pattern.split_once('[').and_then(|(prefix, rest)| Some((prefix, rest.split_once(']')?)));
    let Some((prefix, (ranges, rest))) = parts else { return vec![pattern.into()] };
    let suffixes = expand_pattern(rest);
    if suffixes.is_empty() {
        return Vec::new();
    }
    let numbers = ranges.split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len().min(20);
        Some((first.parse::<u64>().ok()?..=last.parse().ok()?).map(move |n| format!("{n:0width$}")))
    });
    let names = numbers
        .flatten()
        .flat_map(|number| suffixes.iter().map(move |suffix| format!("{prefix}{number}{suffix}")));
    names.take_while(|name| name.len() <= MAX_NAME_BYTES).take(MAX_NAMES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_padding_and_combine() {
        let expected =
            ["a", "r1n09-ib", "r1n10-ib", "r3n09-ib", "r3n10-ib", "10.0.0.9", "10.0.0.10"];
        assert_eq!(expand_hostlist("a,r[1,3]n[09-10]-ib,10.0.0.[9-10],"), expected);
    }

    #[test]
    fn invalid_and_huge_ranges_are_bounded() {
        assert_eq!(expand_hostlist("n[x-2],m[1"), ["m[1"]);
        assert_eq!(expand_hostlist("n[0-99999999999]").len(), MAX_NAMES);
        assert_eq!(expand_hostlist("n[0-99999999999][]"), [""; 0]);
        assert_eq!(expand_hostlist(&("n".repeat(300) + "[1-9]")), [""; 0]);
    }
}
