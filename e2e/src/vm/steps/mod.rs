//! The story, as named steps. Each step after `take-over` needs no other, and leaves the pool at rest.

mod build;
mod failures;
mod install;
mod interruptions;
mod layering;
mod leaving;
mod live;
mod original;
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

const STORY: [Step; 17] = [
    Step {
        name: "install",
        run: install::install,
    },
    Step {
        name: "layered-package",
        run: layering::refuse_until_the_image_has_it,
    },
    Step {
        name: "doctor",
        run: take_over::doctor,
    },
    Step {
        name: "take-over",
        run: take_over::first_reboot,
    },
    Step {
        name: "live-edit",
        run: live::edit_files,
    },
    Step {
        name: "kubelet-setting",
        run: live::set_kubelet,
    },
    Step {
        name: "bad-kubelet-setting",
        run: failures::bad_kubelet_setting,
    },
    Step {
        name: "build",
        run: build::build,
    },
    Step {
        name: "pod-deleted",
        run: interruptions::delete_pod,
    },
    Step {
        name: "power-cut",
        run: interruptions::cut_power,
    },
    Step {
        name: "no-pod-network",
        run: interruptions::fix_pod_network,
    },
    Step {
        name: "bad-containerd",
        run: failures::bad_containerd,
    },
    Step {
        name: "bad-kubelet-image",
        run: failures::bad_kubelet_image,
    },
    Step {
        name: "unbootable-image",
        run: failures::unbootable_image,
    },
    Step {
        name: "rollback",
        run: live::roll_back,
    },
    Step {
        name: "restore",
        run: leaving::restore,
    },
    Step {
        name: "uninstall",
        run: leaving::uninstall,
    },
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
    Ok(STORY
        .into_iter()
        .filter(|step| names.contains(&step.name))
        .collect())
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
    println!(
        "== The steps passed on {} in {} s.",
        scene.guest.tool()?,
        started.elapsed().as_secs()
    );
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
        show_end("laminate status", self.admin.laminate(&["status"]).run());
        show_end(
            "the pods",
            self.admin
                .command("kubectl", &["get", "pods", "-o", "wide"])
                .run(),
        );
        show_end(
            "the daemon",
            self.admin.command("kubectl", &daemon_log).run(),
        );
        show_end(
            "the journal",
            self.guest.run("journalctl --no-pager --lines=30"),
        );
        show_end("the console", qemu::console(&self.admin.sandbox));
    }
}

fn show_end(title: &str, text: Result<String>) {
    const LINES: usize = 30;
    let text = text.unwrap_or_else(|error| format!("{error:#}"));
    let lines: Vec<&str> = text.lines().collect();
    eprintln!(
        "--- {title} ---\n{}",
        lines[lines.len().saturating_sub(LINES)..].join("\n")
    );
}
