//! Parses and formats durations and memory sizes.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

const DAY_SECONDS: u64 = 86400;
const MAX_SECONDS: u64 = 3650 * DAY_SECONDS;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
#[serde(try_from = "String")]
pub struct Seconds(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Megabytes(pub u64);

/// Splits `1.5d 3h` into `(1.5, "d")` and `(3, "h")`.
fn split_quantities(text: &str) -> Option<Vec<(f64, String)>> {
    let (mut rest, mut quantities) = (text.trim(), Vec::new());
    while !rest.is_empty() {
        let digit_count =
            rest.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(rest.len());
        let (number, tail) = rest.split_at(digit_count);
        let tail = tail.trim_start();
        let (unit, tail) =
            tail.split_at(tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len()));
        quantities.push((number.parse().ok()?, unit.to_owned()));
        rest = tail.trim_start();
    }
    Some(quantities)
}

/// Slurm's `D-H`, `D-H:M`, `D-H:M:S` and `H:M:S`.
fn parse_clock_time(text: &str) -> Option<u64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let parse_number = |part: &str| part.parse::<u32>().ok().map(u64::from);
    let parts: Vec<_> = clock.split(':').map(parse_number).collect::<Option<_>>()?;
    let is_unambiguous = parts.len() == 3 || (parts.len() < 3 && text.contains('-'));
    let seconds: u64 = parts.iter().zip([3600, 60, 1]).map(|(count, unit)| count * unit).sum();
    parse_number(days).map(|days| days * DAY_SECONDS + seconds).filter(|_| is_unambiguous)
}

impl FromStr for Seconds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let examples = "write it like 14d, 2w, 36h, 90min or 7-00:00:00";
        let get_unit_seconds = |unit: &str| match unit.to_lowercase().as_str() {
            // `M` could mean months.
            _ if unit == "M" => None,
            "s" | "sec" | "secs" | "second" | "seconds" => Some(1),
            "m" | "min" | "mins" | "minute" | "minutes" => Some(60),
            "h" | "hr" | "hrs" | "hour" | "hours" => Some(3600),
            "d" | "day" | "days" => Some(DAY_SECONDS),
            "w" | "wk" | "week" | "weeks" => Some(7 * DAY_SECONDS),
            _ => None,
        };
        let parse_with_units = || {
            let parts = split_quantities(text)?.into_iter();
            parts
                .map(|(count, unit)| Some(count * get_unit_seconds(&unit)? as f64))
                .sum::<Option<f64>>()
        };
        match parse_clock_time(text.trim()).or_else(|| Some(parse_with_units()?.round() as u64)) {
            Some(seconds @ 1..=MAX_SECONDS) => Ok(Self(seconds)),
            Some(_) => Err(format!("{text:?} is not between a second and ten years")),
            None if text.trim().chars().all(|c| c.is_ascii_digit() || ":M".contains(c)) => {
                Err(format!("{text:?} is ambiguous: {examples}"))
            }
            None => Err(format!("{text:?} is not a duration: {examples}")),
        }
    }
}

impl fmt::Display for Seconds {
    /// The two largest units, such as `3d 4h`.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let total = self.0;
        match [total / DAY_SECONDS, total / 3600 % 24, total / 60 % 60, total % 60] {
            [0, 0, 0, seconds] => write!(f, "{seconds}s"),
            [0, 0, minutes, 0] => write!(f, "{minutes}m"),
            [0, 0, minutes, seconds] => write!(f, "{minutes}m {seconds}s"),
            [0, hours, 0, _] => write!(f, "{hours}h"),
            [0, hours, minutes, _] => write!(f, "{hours}h {minutes}m"),
            [days, 0, ..] => write!(f, "{days}d"),
            [days, hours, ..] => write!(f, "{days}d {hours}h"),
        }
    }
}

impl FromStr for Megabytes {
    type Err = String;

    /// As for the schedulers, a GB is 1024 MB.
    fn from_str(text: &str) -> Result<Self, String> {
        let examples = "write it like 512M, 8G or 1.5T";
        let format_error = || format!("{text:?} is not a size: {examples}");
        let parts = split_quantities(text).ok_or_else(format_error)?;
        let [(count, unit)] = parts.as_slice() else { return Err(format_error()) };
        let factor = match unit.to_lowercase().as_str() {
            "" => return Err(format!("{text:?} is ambiguous: {examples}")),
            "m" | "mb" | "mib" => 1.0,
            "g" | "gb" | "gib" => 1024.0,
            "t" | "tb" | "tib" => 1024.0 * 1024.0,
            _ => return Err(format_error()),
        };
        match (count * factor).ceil() as u64 {
            megabytes @ 1..=0x4000_0000 => Ok(Self(megabytes)),
            _ => Err(format!("{text:?} is not between 1M and 1024T")),
        }
    }
}

impl fmt::Display for Megabytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            megabytes @ 1024.. if megabytes % 1024 == 0 => write!(f, "{} GB", megabytes / 1024),
            megabytes => write!(f, "{megabytes} MB"),
        }
    }
}

impl Megabytes {
    pub fn from_bytes(bytes: u64) -> Self {
        Self(bytes >> 20)
    }
}

impl TryFrom<String> for Seconds {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl TryFrom<String> for Megabytes {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn equivalent_spellings_parse_equally() {
        for week in [
            "7d",
            "1W",
            " 168 hours ",
            "7-00:00:00",
            "6-24",
            "168:00:00",
            "6d 23h60min",
            "0.5w3.5d",
        ] {
            assert_eq!(week.parse(), Ok(Seconds(7 * DAY_SECONDS)), "{week}");
        }
        for size in ["8G", "8gb", "8 GiB", "8192m", "0.0078125T"] {
            assert_eq!(size.parse(), Ok(Megabytes(8192)), "{size}");
        }
    }

    #[test]
    fn ambiguous_or_invalid_text_is_rejected() {
        for (text, expected) in [
            ("14", "ambiguous"),
            ("12:30", "ambiguous"),
            ("1M", "ambiguous"),
            ("1h30", "not a duration"),
            ("-1d", "not a duration"),
            ("1,5d", "not a duration"),
            ("0h", "not between"),
            ("99999999999999999999999w", "not between"),
        ] {
            assert!(text.parse::<Seconds>().unwrap_err().contains(expected), "{text}");
        }
        for (text, expected) in [("8", "ambiguous"), ("8,5G", "not a size"), ("0G", "not between")]
        {
            assert!(text.parse::<Megabytes>().unwrap_err().contains(expected), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn displayed_value_parses_back(seconds in 1..MAX_SECONDS, megabytes in 1..9_999_999_u64) {
            let Seconds(displayed) = Seconds(seconds).to_string().parse().unwrap();
            prop_assert!(displayed <= seconds && seconds - displayed <= seconds / 24);
            prop_assert_eq!(Megabytes(megabytes).to_string().parse(), Ok(Megabytes(megabytes)));
        }

        #[test]
        fn text_without_a_digit_is_rejected(text in "[^0-9]{0,9}") {
            prop_assert!(text.parse::<Seconds>().is_err() && text.parse::<Megabytes>().is_err());
        }
    }
}
