//! The Builds that a pool has no more use for → the actions that end or delete them.

use std::sync::Arc;

use super::action::{Action, Cancellation};
use crate::api::build::{self, Build, Phase, Platform};

/// For the Builds of a stage whose image below is about to be replaced.
pub fn while_below_builds(builds: &[Arc<Build>], platform: Platform) -> Vec<Action> {
    let cancel = |build: &Arc<Build>| {
        let has_started =
            platform == Platform::OpenShift || build.annotation(build::INPUTS).is_some();
        let why = match (build.status.cancelled, has_started) {
            (true, _) => Cancellation::Requested,
            (false, true) => Cancellation::Superseded("the image below it is being built again"),
            (false, false) => return None,
        };

        Some(Action::Cancel(Arc::clone(build), why))
    };

    builds
        .iter()
        .filter(|build| !build.is_finished())
        .filter_map(cancel)
        .collect()
}

/// Ends the Builds of a stage that the pool cannot get to.
pub fn fail_unfinished(builds: &[Arc<Build>], why: &str) -> Vec<Action> {
    let unfinished = builds.iter().filter(|build| !build.is_finished());

    unfinished
        .map(|build| Action::Fail(Arc::clone(build), why.to_owned()))
        .collect()
}

/// As [`fail_unfinished`], after a fault that may pass. Only what a person waits for is ended.
pub fn fail_requests(builds: &[Arc<Build>], why: &str) -> Vec<Action> {
    let mut requests = builds.to_vec();
    requests.retain(|build| build.phase() == Phase::New && !build.is_automatic());

    fail_unfinished(&requests, why)
}

/// Deletes the oldest finished Builds.
pub fn prune(builds: &[Arc<Build>], history: usize) -> Vec<Action> {
    let finished: Vec<&Arc<Build>> = builds.iter().filter(|build| build.is_finished()).collect();
    let excess = finished.len().saturating_sub(history.max(1));

    finished
        .into_iter()
        .take(excess)
        .map(|build| Action::Delete(Arc::clone(build)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::build::stage::tests::{by_hand, in_phase};

    #[test]
    fn a_fault_that_may_pass_ends_no_build_of_laminates_own() {
        let builds = [
            in_phase("own", "New"),
            by_hand("asked", "New"),
            by_hand("running", "Running"),
        ];

        assert_eq!(
            fail_requests(&builds, "why"),
            [Action::Fail(builds[1].clone(), "why".into())]
        );
    }

    #[test]
    fn only_finished_builds_are_pruned_and_the_newest_never() {
        let builds = [
            in_phase("a", "Failed"),
            in_phase("b", "Complete"),
            in_phase("c", "Running"),
        ];

        assert_eq!(prune(&builds, 0), [Action::Delete(builds[0].clone())]);
    }
}
