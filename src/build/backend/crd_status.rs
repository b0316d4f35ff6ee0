//! What is written into a Build of laminate's CRD as it starts, runs and ends.
//!
//! These are the decisions of `crd`. The fields are those that OpenShift sets, so that `oc` shows
//! them.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::api::build::{self, Build, Phase, Verdict, Volume};
use crate::api::{clip, time_between};
use crate::build::runner::Progress;
use crate::build::workspace::{FromImage, StageRun};
use crate::plan::build::action::Cancellation;
use crate::plan::build::recipe;

const SNIPPET_LINES: usize = 5;
const SNIPPET_LINE_LIMIT: usize = 300;

/// How a Build ends.
#[derive(Debug, Default, PartialEq)]
pub struct Ending {
    pub phase: Phase,
    pub reason: &'static str,
    pub message: String,
    /// Empty if the log that was kept stands.
    pub log: String,
    /// Set if it ends before it has started.
    pub inputs: Option<String>,
    pub digest: Option<String>,
    pub is_superseded: bool,
}

/// What the runs of all architectures come to.
#[derive(Debug, PartialEq)]
pub enum Overall {
    Unfinished {
        phase: Phase,
        message: Option<String>,
    },
    Failed(&'static str, String),
    /// With each run's digest.
    Pushed(Vec<String>),
}

impl Ending {
    pub fn error(reason: &'static str, message: String) -> Self {
        Self {
            phase: Phase::Error,
            reason,
            message,
            ..Self::default()
        }
    }

    pub fn skipped() -> Self {
        let log = "Nothing to build: this step has no packages or instructions, or the pool \
            follows another stream.\n";

        Self {
            phase: Phase::Complete,
            log: log.to_owned(),
            ..Self::default()
        }
    }

    pub fn cancelled(why: Cancellation) -> Self {
        let message = match why {
            Cancellation::Requested => "it was cancelled; start it again with `laminate rebuild`",
            Cancellation::Superseded(message) => message,
        };

        Self {
            phase: Phase::Cancelled,
            is_superseded: why != Cancellation::Requested,
            ..Self::error("CancelledBuild", message.to_owned())
        }
    }

    pub fn cannot_run(build: &Build, why: &str) -> Self {
        let ending = Self {
            is_superseded: true,
            ..Self::error("CannotStart", why.to_owned())
        };

        if build.phase() == Phase::New {
            ending.logged()
        } else {
            ending
        }
    }

    /// With its message for a log, as it has no other.
    pub fn logged(self) -> Self {
        Self {
            log: format!("{}\n", self.message),
            ..self
        }
    }

    pub fn patch(&self, build: &Build, now: Timestamp) -> Value {
        let started = build.status.start_timestamp.unwrap_or(now);
        let snippet = if self.phase == Phase::Failed {
            snippet(&self.log)
        } else {
            String::new()
        };
        let unless_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());

        let mut patch = json!({"status": {
            "phase": self.phase,
            "reason": unless_empty(self.reason),
            "message": unless_empty(&self.message),
            "logSnippet": unless_empty(&snippet),
            "startTimestamp": format!("{started:.0}"),
            "completionTimestamp": format!("{now:.0}"),
            "duration": time_between(started, now).as_secs().saturating_mul(1_000_000_000),
        }});

        if self.phase == Phase::Cancelled {
            patch["status"]["cancelled"] = json!(true);
        }
        if let Some(digest) = &self.digest {
            patch["status"]["output"] = json!({"to": {"imageDigest": digest}});
        }
        if let Some(inputs) = &self.inputs {
            patch["metadata"]["annotations"][build::INPUTS] = json!(inputs);
        }
        if self.is_superseded {
            patch["metadata"]["annotations"][build::VERDICT] = json!(Verdict::Superseded.as_str());
        }

        patch
    }
}

/// The Build's own, and those of the settings for any other path.
pub fn volumes(build: &Build, mut defaults: Vec<Volume>) -> Vec<Volume> {
    let own = build.spec.volumes();
    defaults.retain(|default| own.iter().all(|own| own.path != default.path));

    [own, defaults].concat()
}

/// Writes into the Build all that a runner needs, so that any controller can see it through.
pub fn start(
    run: StageRun<'_>,
    from: &FromImage,
    volumes: &[Volume],
    output: &str,
    now: Timestamp,
) -> Value {
    let dockerfile = run.stage.dockerfile.as_deref().unwrap_or_default();
    let volumes: Vec<Value> = volumes.iter().map(Volume::to_json).collect();

    let mut source = json!({
        "dockerfile": recipe::pinned(dockerfile, &from.image, &run.stage.visible),
        "images": null,
        "configMaps": null,
        "secrets": null,
    });
    build::add_context(&mut source, &run.stage.context);

    json!({
        "metadata": {"annotations": {
            build::INPUTS: run.inputs,
            build::VOLUMES: run.volumes,
            build::ARCHITECTURES: from.architectures.join(","),
        }},
        "spec": {
            "source": source,
            "strategy": {"dockerStrategy": {
                "from": {"kind": "DockerImage", "name": from.image},
                "volumes": volumes,
            }},
            "output": {"to": {"kind": "DockerImage", "name": output}},
        },
        "status": {
            "phase": Phase::Pending,
            "startTimestamp": format!("{now:.0}"),
            "outputDockerImageReference": output,
        },
    })
}

/// One failure fails the Build.
pub fn overall(runs: &[(Progress, String)]) -> Overall {
    let mut digests = Vec::new();
    let mut unfinished = None;

    for (progress, _) in runs {
        match progress {
            Progress::Failed(reason, message) => return Overall::Failed(reason, message.clone()),
            Progress::Pending(message) => {
                unfinished = Some((Phase::Pending, Some(message.clone())))
            }
            Progress::Running => unfinished = Some((Phase::Running, None)),
            Progress::Pushed(digest) => digests.push(digest.clone()),
        }
    }

    match unfinished {
        Some((phase, message)) => Overall::Unfinished { phase, message },
        None => Overall::Pushed(digests),
    }
}

/// The runs' logs one after another, so that the whole only ever grows at its end.
pub fn joined_log(runs: &[(Progress, String)]) -> String {
    let mut log = String::new();
    let mut are_earlier_done = true;

    for (progress, own_log) in runs {
        if are_earlier_done || matches!(progress, Progress::Failed(..)) {
            log += own_log;
        }
        are_earlier_done &= matches!(progress, Progress::Pushed(_));
    }

    log
}

/// `None` if the Build says that already.
pub fn progress(build: &Build, phase: Phase, message: Option<&str>) -> Option<Value> {
    let is_shown = build.phase() == phase && build.status.message == message.unwrap_or_default();

    (!is_shown).then(|| json!({"status": {"phase": phase, "message": message}}))
}

/// The end of a log. buildah's last words quote the whole step, so only their first line is kept.
fn snippet(log: &str) -> String {
    let (before, error) = log.rsplit_once("\nError: ").unwrap_or((log, ""));
    let lines: Vec<&str> = before.lines().chain(error.lines().next()).collect();

    let last = &lines[lines.len().saturating_sub(SNIPPET_LINES)..];
    let clipped: Vec<String> = last
        .iter()
        .map(|line| clip(without_go_value(line), SNIPPET_LINE_LIMIT))
        .collect();
    clipped.join("\n")
}

/// buildah follows an unknown instruction with a dump of its own structure.
fn without_go_value(line: &str) -> &str {
    line.split_once(" &imagebuilder.Step{")
        .map_or(line, |(words, _)| words)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(progress: [Progress; 2]) -> Vec<(Progress, String)> {
        progress
            .into_iter()
            .zip(["a".to_owned(), "b".to_owned()])
            .collect()
    }

    #[test]
    fn a_build_is_done_when_every_architecture_is_and_fails_when_one_does() {
        let pushed = || Progress::Pushed("digest".into());
        let running = Overall::Unfinished {
            phase: Phase::Running,
            message: None,
        };

        assert_eq!(
            overall(&runs([pushed(), pushed()])),
            Overall::Pushed(vec!["digest".into(); 2])
        );
        assert_eq!(overall(&runs([Progress::Running, pushed()])), running);
        assert!(matches!(
            overall(&runs([
                Progress::Running,
                Progress::Failed("", String::new())
            ])),
            Overall::Failed(..)
        ));
    }

    #[test]
    fn a_later_runs_log_waits_for_the_earlier_unless_it_has_failed() {
        let log = |progress| joined_log(&runs(progress));

        assert_eq!(log([Progress::Running, Progress::Running]), "a");
        assert_eq!(
            log([Progress::Pushed(String::new()), Progress::Running]),
            "ab"
        );
        assert_eq!(
            log([Progress::Running, Progress::Failed("", String::new())]),
            "ab"
        );
    }

    #[test]
    fn a_failure_quotes_the_end_of_its_log_without_the_whole_step() {
        let log = "one\nError: building at STEP\nthe whole step\n".to_owned();
        let ending = Ending {
            phase: Phase::Failed,
            log,
            ..Ending::default()
        };

        let patch = ending.patch(&Build::default(), Timestamp::UNIX_EPOCH);

        assert_eq!(patch["status"]["logSnippet"], "one\nbuilding at STEP");
    }
}
