//! One stage and its Builds → the next thing to do for it, or how it stands.
//!
//! The builder asks [`next`], acts, observes again, and so on until the stage comes to rest. No
//! action is taken twice in a pass. A result is kept under the hash of its inputs, so a stage that
//! was built before needs no Build.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::action::{Action, Cancellation, StageAction};
use super::recipe;
use super::stages::Stage;
use crate::api::build::{self, Build, Phase, Verdict};
use crate::api::reference::ImageRef;
use crate::api::span::Span;
use crate::api::time_between;
use crate::image::layer;

/// After a failure that may pass. It doubles with each try, up to 64 times this.
const FIRST_RETRY_SECONDS: u64 = 10;
const SHORTEST_POLL: Duration = Duration::from_millis(250);
const LENDER_POLL: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_secs(5);
/// How soon an edit of a build's context or volume is noticed. The controller may not watch Secrets.
const CONTEXT_POLL: Duration = Duration::from_secs(3);

pub struct StageFacts<'a> {
    pub stage: &'a Stage,
    pub below: &'a ImageRef,
    /// The hash of all that the user has said of the stage.
    pub inputs: &'a str,
    /// The same without what its ConfigMaps hold, which is the first release's hash.
    pub inputs_by_name: &'a str,
    /// What would bring the volumes of OpenShift's BuildConfig up to date with the settings.
    pub volumes_patch: Option<Action>,
    /// The Dockerfile of its BuildConfig, if that exists.
    pub shown_dockerfile: Option<&'a str>,
    /// Oldest first.
    pub builds: &'a [Arc<Build>],
    /// What the registry holds for `inputs`, once it has been asked.
    pub result: Option<&'a Option<ImageRef>>,
    /// What this pass has done for the stage.
    pub done: &'a [StageAction],
    pub now: Timestamp,
}

#[derive(Debug, PartialEq)]
pub enum StageStep {
    Act(StageAction),
    LookUpResult,
    Rest(StageReport),
}

#[derive(Debug, Default, PartialEq)]
pub struct StageReport {
    pub state: StageState,
    /// The same for each failure of the same inputs.
    pub failure_id: Option<String>,
    /// How the last Build of these inputs failed.
    pub fault: Option<String>,
    /// Whether that Build was started by hand, and succeeded.
    pub retriggered: bool,
    pub poll: Option<Duration>,
}

#[derive(Debug, Default, PartialEq)]
pub enum StageState {
    Built(ImageRef),
    /// With what its Build is doing.
    Building(String),
    #[default]
    Failed,
}

pub fn next(facts: &StageFacts<'_>) -> StageStep {
    let is_new = |action: &StageAction| !facts.done.iter().any(|done| done.repeats(action));
    if let Some(action) = actions(facts).into_iter().find(is_new) {
        return StageStep::Act(action);
    }

    if facts.stage.dockerfile.is_none() {
        let state = StageState::Built(facts.below.clone());
        return StageStep::Rest(StageReport {
            state,
            ..StageReport::default()
        });
    }
    if let Some(build) = running(facts) {
        return StageStep::Rest(building(build, facts.now));
    }

    let Some(result) = facts.result else {
        return StageStep::LookUpResult;
    };

    let mut step = conclude(facts, result.as_ref());
    if let StageStep::Rest(report) = &mut step
        && (facts.inputs != facts.inputs_by_name || !facts.stage.context.is_empty())
    {
        report.poll = Some(
            report
                .poll
                .map_or(CONTEXT_POLL, |poll| poll.min(CONTEXT_POLL)),
        );
    }
    step
}

/// For a stage whose inputs are not known. Its last result must not be taken for current.
pub fn cannot_run(stage: &Stage, fault: String) -> StageReport {
    StageReport {
        failure_id: Some(format!("{:?} {fault}", stage.dockerfile)),
        fault: Some(fault),
        poll: Some(CONTEXT_POLL),
        ..StageReport::default()
    }
}

/// Whether a person has had the stage built again under this release.
pub fn is_rebuilt(builds: &[Arc<Build>]) -> bool {
    let version = layer::VERSION.to_string();

    builds.iter().any(|build| {
        build.annotation(build::LAYER_VERSION) == Some(&version) && build.phase() == Phase::Complete
    })
}

/// A result stands when a kind of node leaves, and is built again when a new kind joins, if the
/// image below is on offer for that.
pub fn serves(built: &BTreeSet<String>, wanted: &[String], offered: &BTreeSet<String>) -> bool {
    let can_be_added = |wanted: &String| !built.contains(wanted) && offered.contains(wanted);

    offered.len() <= 1 || !wanted.iter().any(can_be_added)
}

/// All that is to be done for the Builds as they are, in order.
fn actions(facts: &StageFacts<'_>) -> Vec<StageAction> {
    let mut actions = Vec::new();

    let dockerfile = facts
        .stage
        .dockerfile
        .as_deref()
        .unwrap_or(recipe::NO_PACKAGES);
    if facts.stage.is_ours
        && facts
            .shown_dockerfile
            .is_some_and(|shown| shown != dockerfile)
    {
        actions.push(StageAction::ShowDockerfile(dockerfile.to_owned()));
    }
    actions.push(StageAction::Prepare);

    for build in unfinished(facts) {
        let marks = [build::AUTOMATIC, build::INPUTS, build::LAYER_VERSION];
        if marks.iter().all(|mark| build.annotation(mark).is_none()) {
            actions.push(StageAction::MarkRequest(Arc::clone(build)));
        }

        actions.extend(ending(facts, build));
    }

    actions.extend(running(facts).cloned().map(StageAction::Advance));

    let unjudged =
        tried(facts).filter(|build| build.phase() == Phase::Complete && build.verdict().is_none());
    actions.extend(unjudged.cloned().map(StageAction::Accept));

    actions
}

/// How an unfinished Build is ended, if it is not to run.
fn ending(facts: &StageFacts<'_>, build: &Arc<Build>) -> Option<StageAction> {
    let cancel = |why| Some(StageAction::Other(Action::Cancel(Arc::clone(build), why)));

    let is_stale = build.annotation(build::INPUTS).is_some() && !has_these_inputs(facts, build);
    let gives_way = build.is_automatic() && unfinished(facts).any(|other| !other.is_automatic());
    if is_stale || gives_way {
        return cancel(Cancellation::Superseded("a newer build took its place"));
    }
    if build.status.cancelled {
        return cancel(Cancellation::Requested);
    }

    facts
        .stage
        .dockerfile
        .is_none()
        .then(|| StageAction::Skip(Arc::clone(build)))
}

/// The Builds of a BuildConfig run one at a time.
fn running<'a>(facts: &StageFacts<'a>) -> Option<&'a Arc<Build>> {
    unfinished(facts).find(|build| ending(facts, build).is_none())
}

/// With no Build left to run.
fn conclude(facts: &StageFacts<'_>, result: Option<&ImageRef>) -> StageStep {
    let last = tried(facts).next_back();

    // A retrigger that was called off leaves all as it was. One that failed is reported, and holds
    // up nothing.
    let is_harmless = |build: &Build| result.is_some() && build.phase() == Phase::Cancelled;
    let failed = last.filter(|build| build.has_failed() && !is_harmless(build));

    let mut report = StageReport {
        failure_id: failed.map(|_| facts.inputs.to_owned()),
        fault: failed.map(|build| build.failure()),
        retriggered: last
            .is_some_and(|build| build.phase() == Phase::Complete && !build.is_automatic()),
        ..StageReport::default()
    };

    if let Some(image) = result {
        report.state = StageState::Built(image.clone());
        return StageStep::Rest(report);
    }

    if let Some(build) = failed {
        report.poll = retry_at(build).map(|time| time_between(facts.now, time));
        if report.poll != Some(Duration::ZERO) {
            return StageStep::Rest(report);
        }
    }

    if let Some(lender) = facts.stage.lender.as_ref().filter(|lender| lender.is_busy) {
        let doing = format!("waiting for pool {}, whose build may serve", lender.pool);
        report.state = StageState::Building(doing);
        report.poll = Some(LENDER_POLL);
        return StageStep::Rest(report);
    }

    // The volumes are among the inputs, so they change only when a build is due anyway. That build
    // starts in the next pass, which has the new inputs.
    let patch = facts.volumes_patch.clone().map(StageAction::Other);
    let has_patched =
        |done: &StageAction| matches!(done, StageAction::Other(Action::PatchConfig(..)));
    let action = patch.unwrap_or(StageAction::Create {
        tries: failed.map_or(0, |build| build.tries()) + 1,
    });
    if !facts
        .done
        .iter()
        .any(|done| done.repeats(&action) || has_patched(done))
    {
        return StageStep::Act(action);
    }

    report.state = StageState::Building(format!("a Build of {} is starting", facts.stage.config));
    report.poll = Some(SHORTEST_POLL);
    StageStep::Rest(report)
}

fn building(build: &Build, now: Timestamp) -> StageReport {
    let mut doing = format!("Build {} is {}", build.name(), build.phase());
    if !build.status.message.is_empty() {
        doing = format!("{doing}: {}", build.status.message);
    }

    // Quick builds are seen quickly, and long ones cost little.
    let age = time_between(build.status.start_timestamp.unwrap_or(now), now);
    let poll = (age / 20).clamp(SHORTEST_POLL, LONGEST_POLL);

    StageReport {
        state: StageState::Building(doing),
        poll: Some(poll),
        ..StageReport::default()
    }
}

/// `None` for a failure that only an edit or a retrigger can cure.
fn retry_at(build: &Build) -> Option<Timestamp> {
    let doublings = build.tries().saturating_sub(1).min(6);
    let wait = Span::seconds(FIRST_RETRY_SECONDS << doublings);
    let ended = build.status.completion_timestamp.unwrap_or_default();

    build.may_pass().then(|| wait.after(ended))
}

fn unfinished<'a>(facts: &StageFacts<'a>) -> impl Iterator<Item = &'a Arc<Build>> + use<'a> {
    facts.builds.iter().filter(|build| !build.is_finished())
}

/// The finished Builds that say something about these inputs.
fn tried<'a>(facts: &'a StageFacts<'_>) -> impl DoubleEndedIterator<Item = &'a Arc<Build>> {
    let finished = facts.builds.iter().filter(|build| build.is_finished());

    finished.filter(|build| {
        has_these_inputs(facts, build) && build.verdict() != Some(Verdict::Superseded)
    })
}

fn has_these_inputs(facts: &StageFacts<'_>, build: &Build) -> bool {
    let inputs = build.annotation(build::INPUTS);

    // An upgrade must neither cancel that release's last Build nor try it again.
    let is_newest = facts
        .builds
        .last()
        .is_some_and(|newest| newest.name() == build.name());
    let is_first_releases =
        is_newest && build.verdict().is_none() && inputs == Some(facts.inputs_by_name);

    facts.stage.dockerfile.is_some() && (inputs == Some(facts.inputs) || is_first_releases)
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::build::tests::read;

    /// A Build that laminate started for the inputs `these`, unless `annotations` says otherwise.
    fn build(name: &str, status: Value, annotations: Value) -> Arc<Build> {
        let mut all = json!({build::AUTOMATIC: "true", build::INPUTS: "these"});
        json_patch::merge(&mut all, &annotations);

        Arc::new(read(
            json!({"metadata": {"name": name, "annotations": all}, "status": status}),
        ))
    }

    pub fn in_phase(name: &str, phase: &str) -> Arc<Build> {
        build(name, json!({"phase": phase}), json!({}))
    }

    pub fn by_hand(name: &str, phase: &str) -> Arc<Build> {
        let marks =
            json!({build::AUTOMATIC: null, build::LAYER_VERSION: "1", build::VERDICT: "accepted"});

        build(name, json!({"phase": phase}), marks)
    }

    /// One pass in which no action has any effect. Returns those after `Prepare`, and the report.
    fn pass(
        builds: &[Arc<Build>],
        result: Option<u64>,
        second: i64,
    ) -> (Vec<StageAction>, StageReport) {
        let stage = Stage {
            dockerfile: Some("FROM configs".into()),
            ..Stage::default()
        };
        let result = result.map(ImageRef::numbered);
        let mut looked_up = None;
        let mut done = Vec::new();

        loop {
            let facts = StageFacts {
                stage: &stage,
                below: &ImageRef::numbered(0),
                inputs: "these",
                inputs_by_name: "these",
                volumes_patch: None,
                shown_dockerfile: None,
                builds,
                result: looked_up,
                done: &done,
                now: Timestamp::from_second(second).unwrap(),
            };

            match next(&facts) {
                StageStep::Act(action) => done.push(action),
                StageStep::LookUpResult => looked_up = Some(&result),
                StageStep::Rest(report) => return (done.split_off(1), report),
            }
        }
    }

    #[test]
    fn a_result_is_reused_and_without_one_a_single_build_is_created() {
        let (actions, report) = pass(&[], Some(1), 0);
        assert_eq!(actions, []);
        assert_eq!(report.state, StageState::Built(ImageRef::numbered(1)));

        let (actions, report) = pass(&[], None, 0);
        assert_eq!(actions, [StageAction::Create { tries: 1 }]);
        assert!(matches!(report.state, StageState::Building(_)));
    }

    #[test]
    fn a_result_that_the_registry_lost_is_built_again() {
        let (actions, _) = pass(&[by_hand("a", "Complete")], None, 0);

        assert_eq!(actions, [StageAction::Create { tries: 1 }]);
    }

    #[test]
    fn a_build_of_other_inputs_gives_way_and_so_does_laminates_to_a_persons() {
        let stale = build(
            "stale",
            json!({"phase": "Running"}),
            json!({build::INPUTS: "other"}),
        );
        let builds = [
            stale,
            in_phase("automatic", "Running"),
            by_hand("asked", "New"),
        ];

        let (actions, _) = pass(&builds, None, 0);

        let why = Cancellation::Superseded("a newer build took its place");
        let cancel = |index: usize| StageAction::Other(Action::Cancel(builds[index].clone(), why));
        assert_eq!(
            actions,
            [
                cancel(0),
                cancel(1),
                StageAction::Advance(builds[2].clone())
            ]
        );
    }

    #[test]
    fn a_finished_build_is_accepted_before_the_result_is_read() {
        let builds = [in_phase("a", "Complete")];

        assert_eq!(
            pass(&builds, Some(1), 0).0,
            [StageAction::Accept(builds[0].clone())]
        );
    }

    #[test]
    fn a_failure_is_tried_again_only_if_it_may_pass_and_ever_later() {
        let failed = |reason: &str| {
            [build(
                "a",
                json!({"phase": "Failed", "reason": reason}),
                json!({build::TRY: "2"}),
            )]
        };

        let (actions, report) = pass(&failed("DockerBuildFailed"), None, 9999);
        assert_eq!(actions, []);
        assert_eq!((report.state, report.poll), (StageState::Failed, None));

        assert_eq!(
            pass(&failed("BuildPodEvicted"), None, 10).1.poll,
            Some(Duration::from_secs(10))
        );
        assert_eq!(
            pass(&failed("BuildPodEvicted"), None, 20).0,
            [StageAction::Create { tries: 3 }]
        );
    }

    #[test]
    fn a_failed_retrigger_is_reported_over_the_result_and_a_cancelled_one_is_not() {
        let (_, failed) = pass(&[by_hand("a", "Failed")], Some(1), 0);
        let (_, cancelled) = pass(&[by_hand("a", "Cancelled")], Some(1), 0);

        assert!(matches!(failed.state, StageState::Built(_)) && failed.fault.is_some());
        assert_eq!(cancelled.fault, None);
    }
}
