//! Reads files in the syntax of slurm.conf.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::hostlist::expand_hostlist;
use crate::scheduler::SchedulerError;

const DEFAULT_SPOOL_DIRECTORY: &str = "/var/spool/slurmd";
const MAX_INCLUDE_DEPTH: usize = 16;

/// The last value of each key in a file and those that it includes. Keys are in lower case.
#[derive(Default)]
pub struct ConfigFile {
    values: BTreeMap<String, String>,
    /// Every value of `NodeName`, `NodeHostname` and `NodeAddr`.
    pub hostlists: Vec<String>,
    pub node_count: usize,
    /// In gres.conf, the lines that have `Name` or `AutoDetect`.
    pub gres_lines: Vec<BTreeMap<String, String>>,
    /// Each file that was read, and its version before that.
    sources: Vec<(PathBuf, Option<FileVersion>)>,
}

/// The inode, the size, and the seconds and nanoseconds of the last change.
type FileVersion = (u64, u64, i64, i64);

fn read_version(file: &Path) -> Option<FileVersion> {
    file.metadata()
        .ok()
        .map(|status| (status.ino(), status.size(), status.ctime(), status.ctime_nsec()))
}

impl ConfigFile {
    pub fn read(file: &Path) -> Result<Self, SchedulerError> {
        let mut config = Self::default();
        config.add_file(file, file.parent().unwrap_or(Path::new("/")), 0).map(|()| config)
    }

    /// Whether `read(file)` would return the same.
    pub fn is_current_for(&self, file: &Path) -> bool {
        self.sources.first().is_some_and(|(first, _)| first == file)
            && self.sources.iter().all(|(path, version)| read_version(path) == *version)
    }

    fn add_file(
        &mut self,
        file: &Path,
        directory: &Path,
        depth: usize,
    ) -> Result<(), SchedulerError> {
        if depth > MAX_INCLUDE_DEPTH {
            return Err(SchedulerError::Other(format!("{} includes itself", file.display())));
        }
        self.sources.push((file.into(), read_version(file)));
        let text = String::from_utf8_lossy_owned(fs_err::read(file)?);
        for line in split_logical_lines(text.trim_start_matches('\u{feff}')) {
            let mut words = line.split_whitespace();
            if words.next().is_some_and(|word| word.eq_ignore_ascii_case("include")) {
                let cluster = self.get("clustername").unwrap_or_default().to_lowercase();
                let name = words.next().unwrap_or_default().replace("%c", &cluster);
                // Slurm skips a glob pattern.
                if !name.contains('*') {
                    self.add_file(&directory.join(name), directory, depth + 1)?;
                }
                continue;
            }
            let pairs = parse_pairs(&line).map(|(key, value)| (key.to_lowercase(), value.into()));
            let pairs: BTreeMap<String, String> = pairs.collect();
            let hostlists = ["nodename", "nodehostname", "nodeaddr"].map(|key| pairs.get(key));
            self.hostlists.extend(hostlists.into_iter().flatten().map(|list| list.to_lowercase()));
            self.node_count += pairs.get("nodename").map_or(0, |list| expand_hostlist(list).len());
            if pairs.contains_key("name") || pairs.contains_key("autodetect") {
                self.gres_lines.push(pairs.clone());
            }
            self.values.extend(pairs);
        }
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    /// Whether a list such as `task/cgroup,affinity` contains `item`.
    pub fn contains(&self, key: &str, item: &str) -> bool {
        let mut items = self.get(key).unwrap_or_default().split([',', '/']);
        items.any(|listed| listed.trim().eq_ignore_ascii_case(item))
    }

    pub fn get_spool_directory(&self) -> &str {
        self.get("slurmdspooldir").unwrap_or(DEFAULT_SPOOL_DIRECTORY)
    }
}

/// Drops comments and joins continued lines.
fn split_logical_lines(text: &str) -> Vec<String> {
    let mut lines = vec![String::new()];
    for physical in text.lines() {
        let comment =
            physical.match_indices('#').find(|&(index, _)| !physical[..index].ends_with('\\'));
        let code =
            physical[..comment.map_or(physical.len(), |(index, _)| index)].replace("\\#", "#");
        let continued = code.trim_end().strip_suffix('\\');
        if let Some(line) = lines.last_mut() {
            line.push_str(continued.unwrap_or(&code));
        }
        if continued.is_none() {
            lines.push(String::new());
        }
    }
    lines
}

/// The pairs in `Key=value Other = "quoted value"`.
fn parse_pairs(mut line: &str) -> impl Iterator<Item = (&str, &str)> {
    std::iter::from_fn(move || {
        let (key, rest) = line.split_once('=')?;
        let rest = rest.trim_start();
        let (value, after) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => rest.split_once(char::is_whitespace).unwrap_or((rest, "")),
        };
        line = after;
        Some((key.trim(), value))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read_spool_directory(files: &[(&str, &[u8])]) -> Result<String, SchedulerError> {
        let directory = tempfile::tempdir()?;
        for (name, text) in files {
            std::fs::write(directory.path().join(name), text)?;
        }
        Ok(ConfigFile::read(&directory.path().join("slurm.conf"))?.get_spool_directory().into())
    }

    #[test]
    fn setting_is_found_in_any_syntax() {
        for text in [
            b"SlurmdSpoolDir=/s/d".as_slice(),
            b"\xef\xbb\xbfslurmdspooldir\t=\t/s/d\r\n",
            b"# caf\xe9\nA=1 SLURMDSPOOLDIR=\"/s/d\" B=2 # SlurmdSpoolDir=/no\n",
            b"SlurmdSpoolDir=/old\nSlurmdSpoolDir=\\ # moved\r\n/s/d\n",
        ] {
            assert_eq!(read_spool_directory(&[("slurm.conf", text)]).unwrap(), "/s/d");
        }
        assert_eq!(
            read_spool_directory(&[("slurm.conf", b"#SlurmdSpoolDir=/no")]).unwrap(),
            DEFAULT_SPOOL_DIRECTORY
        );
    }

    #[test]
    fn includes_are_followed() {
        let main = ("slurm.conf", b"ClusterName=Big\nINCLUDE %c.conf\n".as_slice());
        assert_eq!(
            read_spool_directory(&[main, ("big.conf", b"SlurmdSpoolDir=/s/%n")]).unwrap(),
            "/s/%n"
        );
        assert!(read_spool_directory(&[main]).unwrap_err().to_string().contains("big.conf"));
        let error = read_spool_directory(&[("slurm.conf", b"include slurm.conf")]).unwrap_err();
        assert!(error.to_string().ends_with("includes itself"));
    }

    #[test]
    fn result_is_current_until_an_included_file_changes() {
        let directory = tempfile::tempdir().unwrap();
        let [main, nodes] = ["slurm.conf", "nodes.conf"].map(|name| directory.path().join(name));
        std::fs::write(&main, "include nodes.conf").unwrap();
        std::fs::write(&nodes, "NodeName=a").unwrap();
        let config = ConfigFile::read(&main).unwrap();
        assert!(config.is_current_for(&main) && !config.is_current_for(&nodes));
        std::fs::write(&nodes, "NodeName=a,b").unwrap();
        assert!(!config.is_current_for(&main));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn earlier_text_does_not_hide_a_setting(before in "[a=\" \t#\\\\é\r\n]{0,40}") {
            let lines = split_logical_lines(&format!("{before}\n\nSlurmdSpoolDir=/s"));
            let last = lines.iter().flat_map(|line| parse_pairs(line)).last();
            prop_assert_eq!(last, Some(("SlurmdSpoolDir", "/s")));
        }
    }
}
