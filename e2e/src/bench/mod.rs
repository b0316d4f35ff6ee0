//! `make bench`: each figure of `docs/performance.md`, beside its baseline in the same run.
//!
//! `scale` and `compile` stand alone. `images` and then `nodes` work in the one lab that `workload` prepares.
//! This file chooses among them, and has the means of timing and printing.

mod compile;
mod fleet;
mod images;
mod nodes;
mod scale;
mod workload;

use std::time::Instant;

use anyhow::{Result, bail};

use self::workload::Workload;

const GROUPS: [&str; 8] = [
    "render", "scale", "steering", "variants", "compile", "images", "nodes", "buildah",
];

/// Runs the named groups of rows, or all if none is named.
pub fn run(names: &[&str]) -> Result<()> {
    if let Some(unknown) = names.iter().find(|name| !GROUPS.contains(name)) {
        bail!("{unknown} is not one of {GROUPS:?}");
    }
    let wants = |name: &str| names.is_empty() || names.contains(&name);

    if wants("render") {
        scale::render()?;
    }
    if wants("scale") {
        scale::nodes()?;
    }
    if wants("steering") {
        scale::steered_nodes()?;
    }
    if wants("variants") {
        scale::variants()?;
    }
    if wants("compile") {
        compile::measure()?;
    }

    let needs_workload = wants("images") || wants("nodes") || wants("buildah");
    if !needs_workload {
        return Ok(());
    }

    let workload = Workload::new()?;
    let told = images::measure(&workload)?;
    if wants("nodes") {
        nodes::measure(&workload)?;
    }
    if wants("buildah") {
        images::against_buildah(&workload, &told)?;
    }
    Ok(())
}

/// Times in seconds, from the shortest to the longest.
pub struct Samples(Vec<f64>);

impl Samples {
    /// `measure` is given the number of the run.
    fn of(runs: usize, measure: impl FnMut(usize) -> Result<f64>) -> Result<Self> {
        let values = (0..runs).map(measure).collect::<Result<_>>()?;
        Ok(Self::new(values))
    }

    fn new(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }
}

impl std::fmt::Display for Samples {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let count = self.0.len();
        let median = self.median();
        let least = self.0[0];
        let most = self.0[count - 1];
        write!(f, "{median:.3} s ({least:.3} to {most:.3}, n={count})")
    }
}

/// The seconds that `work` takes.
fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let started = Instant::now();
    let _output = work()?;
    Ok(started.elapsed().as_secs_f64())
}

/// Prints a figure, its baseline and their ratio.
fn row(what: &str, ours: &Samples, against: &str, baseline: &Samples) {
    println!("{what}: {ours}");
    println!("    {against}: {baseline}");
    println!("    ratio {:.3}", ours.median() / baseline.median());
}

enum Spender {
    Itself,
    /// Those that have ended.
    Children,
}

/// Of a process so far, in user and kernel mode.
fn cpu_seconds(pid: u32, spender: Spender) -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;

    let fields_before = match spender {
        Spender::Itself => 13,
        Spender::Children => 15,
    };
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.split(' ').skip(fields_before).take(2);
    let ticks: Result<f64, _> = fields.map(str::parse::<f64>).sum();

    Ok(ticks? / TICKS_PER_SECOND)
}

/// A field of `/proc/PID/status`, in MB.
fn megabytes(pid: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    let digits = value.trim_matches(|c: char| !c.is_ascii_digit());
    let kibibytes: f64 = digits.parse().ok()?;
    Some(kibibytes * 1024.0 / 1e6)
}
