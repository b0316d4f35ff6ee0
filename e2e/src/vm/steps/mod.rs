//! The story, as named steps in the order of `STORY`. Each step after `take-over` needs no other,
//! and leaves the pool at rest.

mod build;
mod failures;
mod fast_path;
mod install;
mod interruptions;
mod layering;
mod leaving;
mod live;
mod new_machine;
mod original;
mod own_content;
mod rule_cases;
mod rules;
mod take_over;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::admin::Admin;
use super::guest::Guest;
use super::qemu;
use crate::{Api, Run, Sandbox};

/// What a step works with.
pub struct Scene {
    admin: Admin,
    guest: Guest,
    /// What `hack/builder-trees.sh` made.
    trees: PathBuf,
}

pub struct Step {
    name: &'static str,
    run: fn(&Scene) -> Result<()>,
}

const fn step(name: &'static str, run: fn(&Scene) -> Result<()>) -> Step {
    Step { name, run }
}

const STORY: [Step; 22] = [
    step("install", install::install),
    step("layered-package", layering::refuse_until_the_image_has_it),
    step("doctor", take_over::doctor),
    step("take-over", take_over::first_reboot),
    step("live-edit", live::edit_files),
    step("fast-path", fast_path::survive_power_cut),
    step("kubelet-setting", live::set_kubelet),
    step("bad-kubelet-setting", failures::bad_kubelet_setting),
    step("unit-deleted", live::delete_unit),
    step("rules", rules::prove),
    step("build", build::build),
    step("pod-deleted", interruptions::delete_pod),
    step("power-cut", interruptions::cut_power),
    step("own-content", own_content::survive_power_cut),
    step("no-pod-network", interruptions::fix_pod_network),
    step("bad-containerd", failures::bad_containerd),
    step("bad-kubelet-image", failures::bad_kubelet_image),
    step("unbootable-image", failures::unbootable_image),
    step("rollback", live::roll_back),
    step("restore", leaving::restore),
    step("new-machine", new_machine::join_with_no_reboot),
    step("uninstall", leaving::uninstall),
];

/// In the story's order.
pub fn named(names: &[&str]) -> Result<Vec<Step>> {
    let known = STORY.map(|step| step.name);
    for name in names {
        ensure!(
            known.contains(name),
            "{name} is not one of the steps: {}",
            known.join(" ")
        );
    }

    let mut steps = Vec::from(STORY);
    steps.retain(|step| names.contains(&step.name));
    Ok(steps)
}

/// The named steps with those that they need, or the whole story if none is named.
pub fn for_new_lab(names: &[&str]) -> Result<Vec<Step>> {
    if names.is_empty() {
        return Ok(STORY.into());
    }
    named(&[&["install", "take-over"], names].concat())
}

pub fn run(scene: &Scene, steps: &[Step]) -> Result<()> {
    let started = Instant::now();
    for step in steps {
        let outcome = timed(step.name, || (step.run)(scene));
        if outcome.is_err() {
            scene.show_evidence();
            return outcome;
        }
    }

    let tool = scene.guest.tool()?;
    let seconds = started.elapsed().as_secs();
    println!("== The steps passed on {tool} in {seconds} s.");
    Ok(())
}

pub fn timed(name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let started = Instant::now();
    work().with_context(|| format!("step {name} failed"))?;
    println!("== {name}: {} s", started.elapsed().as_secs());
    Ok(())
}

impl Scene {
    pub fn new(sandbox: &Sandbox, trees: &Path) -> Result<Self> {
        let admin = Admin {
            api: Api::new(sandbox.dir())?,
            sandbox: sandbox.clone(),
        };
        Ok(Self {
            admin,
            guest: Guest(sandbox.clone()),
            trees: trees.to_owned(),
        })
    }

    /// Any of these may be out of reach after a failure, and then says so.
    fn show_evidence(&self) {
        let daemon_log = [
            "logs",
            "daemonset/laminate-daemon",
            "--tail=20",
            "--pod-running-timeout=1s",
        ];
        let kubectl = |args: &[&str]| self.admin.command("kubectl", args).run();
        let journal = "journalctl --no-pager --lines=30";

        show_end("laminate status", self.admin.laminate(&["status"]).run());
        show_end("the pods", kubectl(&["get", "pods", "-o", "wide"]));
        show_end("the daemon", kubectl(&daemon_log));
        show_end("the journal", self.guest.run(journal));
        show_end("the console", qemu::console(&self.admin.sandbox));
    }
}

fn show_end(title: &str, text: Result<String>) {
    const LINES: usize = 30;
    let text = text.unwrap_or_else(|error| format!("{error:#}"));
    let lines: Vec<&str> = text.lines().collect();
    let last_lines = &lines[lines.len().saturating_sub(LINES)..];

    eprintln!("--- {title} ---\n{}", last_lines.join("\n"));
}
