//! `make bench`: each figure of `docs/performance.md`, beside its baseline in the same run.

mod images;
mod nodes;
mod scale;
mod workload;

use std::time::Instant;

use anyhow::{Result, bail};

use self::workload::Workload;

/// Seconds, or any other measure.
pub struct Samples(Vec<f64>);

impl Samples {
    /// `measure` is given the number of the run.
    fn of(runs: usize, measure: impl FnMut(usize) -> Result<f64>) -> Result<Self> {
        (0..runs).map(measure).collect::<Result<_>>().map(Self::new)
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
        write!(
            f,
            "{:.3} s ({:.3} to {:.3}, n={})",
            self.median(),
            self.0[0],
            self.0[self.0.len() - 1],
            self.0.len()
        )
    }
}

fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let started = Instant::now();
    work().map(|_| started.elapsed().as_secs_f64())
}

fn row(what: &str, ours: &Samples, against: &str, baseline: &Samples) {
    println!(
        "{what}: {ours}\n    {against}: {baseline}\n    ratio {:.3}",
        ours.median() / baseline.median()
    );
}

/// A field of `/proc/PID/status`, in MB.
fn megabytes(pid: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes: f64 = status
        .lines()
        .find_map(|line| line.strip_prefix(field))?
        .trim_matches(|c: char| !c.is_ascii_digit())
        .parse()
        .ok()?;
    Some(kibibytes * 1024.0 / 1e6)
}

/// With no names, every group of rows.
pub fn run(names: &[&str]) -> Result<()> {
    const GROUPS: [&str; 5] = ["render", "scale", "images", "nodes", "buildah"];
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
    if !["images", "nodes", "buildah"].into_iter().any(wants) {
        return Ok(());
    }
    let workload = Workload::new()?;
    let told = images::measure(&workload)?;
    if wants("nodes") {
        nodes::measure(&workload)?;
    }
    if wants("buildah") {
        images::against_buildah(&workload, &told)
    } else {
        Ok(())
    }
}
