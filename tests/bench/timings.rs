//! Timing samples, and the rows of the report.

use std::collections::BTreeMap;
use std::time::Instant;

use lab::{Accelerator, Node};

/// Samples in milliseconds, by the name of the timed operation.
#[derive(Default)]
pub struct Timings(BTreeMap<String, Vec<f64>>);

impl Timings {
    /// Parses `NAME MICROSECONDS` lines.
    pub fn parse(lines: &str) -> Self {
        let mut timings = Self::default();
        for (name, micros) in lines.lines().filter_map(|line| line.split_once(' ')) {
            timings.add_sample(name, micros.parse::<f64>().expect("microseconds") / 1000.0);
        }
        timings
    }

    /// The script that times `commands` in the guest, interleaved.
    pub fn format_script(rounds: u32, commands: &[(&str, &str)]) -> String {
        let pairs =
            commands.iter().map(|(name, command)| Node::quote_shell(&format!("{name}={command}")));
        format!("/opt/guest/time-commands.sh {rounds} {}", pairs.collect::<Vec<_>>().join(" "))
    }

    fn add_sample(&mut self, name: &str, millis: f64) {
        self.0.entry(name.into()).or_default().push(millis);
    }

    /// Times an operation that the host drives.
    pub fn measure(&mut self, node: &Node, name: &str, label: impl FnOnce()) {
        let millis = if matches!(node.accelerator, Accelerator::Icount { .. }) {
            let read_clock = || {
                node.run_as_root("echo $EPOCHREALTIME").parse::<f64>().expect("seconds") * 1000.0
            };
            let (earlier, started) = (read_clock(), read_clock());
            // Reading the guest's clock takes time too.
            self.add_sample("empty", started - earlier);
            label();
            read_clock() - started
        } else {
            let started = Instant::now();
            label();
            started.elapsed().as_secs_f64() * 1000.0
        };
        self.add_sample(name, millis);
    }

    /// The median and the 99th percentile, less the median of `empty` if that was timed.
    pub fn get_percentiles(&self, name: &str) -> [f64; 2] {
        let get_quantile = |name: &str, quantile: f64| {
            let mut sorted = self.0.get(name)?.clone();
            sorted.sort_by(f64::total_cmp);
            let index = (sorted.len() - 1) as f64 * quantile;
            let (below, above) = (sorted[index as usize], sorted[index.ceil() as usize]);
            Some(below + (above - below) * index.fract())
        };
        let overhead = get_quantile("empty", 0.5).filter(|_| name != "move").unwrap_or(0.0);
        [0.5, 0.99].map(|quantile| get_quantile(name, quantile).expect("samples") - overhead)
    }

    pub fn format_cell(&self, name: &str) -> String {
        let [median, p99] = self.get_percentiles(name);
        let digits = usize::from(median < 100.0);
        format!("{median:.digits$} ({p99:.0})")
    }

    /// Prints the samples `name` beside `other`, which `other_label` describes.
    pub fn print_comparison(&self, label: &str, name: &str, other_label: &str, other: &str) {
        let ratio = self.get_percentiles(other)[0] / self.get_percentiles(name)[0];
        println!(
            "| {label} | {} | {other_label} | {} | {ratio:.2}x |",
            self.format_cell(name),
            self.format_cell(other)
        );
    }

    /// Prints the geometric mean of the speed-ups of paired samples.
    pub fn print_paired_ratio(&self, name: &str, other: &str) {
        let pairs = self.0[name].iter().zip(&self.0[other]);
        let logs: Vec<_> =
            pairs.map(|(millis, other_millis)| (other_millis / millis).ln()).collect();
        let count = logs.len() as f64;
        let mean = logs.iter().sum::<f64>() / count;
        let variance = logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>() / (count - 1.0);
        let (ratio, error) = (mean.exp(), mean.exp() * (variance / count).sqrt());
        println!("| The same by pairs, with its standard error | | | | {ratio:.3}x ± {error:.3} |");
    }

    pub fn print_row(&self, label: &str, name: &str) {
        println!("| {label} | {} | | | |", self.format_cell(name));
    }
}
