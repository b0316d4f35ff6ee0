//! The times of a pool's edits → how much longer to wait, so that a burst makes one image.

use std::time::Duration;

use serde_json::json;

use crate::api::layered_pool::LayeredPoolSpec;

/// A stream of edits holds up an image for at most this many times `settle`.
const LONGEST_SETTLE: u32 = 10;

/// When the inputs of the image last changed. Times are on a clock that only goes forward.
#[derive(Default)]
pub struct Edits {
    /// `None` until the first look.
    inputs: Option<String>,
    /// The first and the last edit that are not in an image yet.
    unsettled: Option<(Duration, Duration)>,
}

pub struct SettleFacts<'a> {
    /// The fingerprint of the pool's MachineConfigs.
    pub configs: &'a str,
    pub node_configs: &'a str,
    pub spec: &'a LayeredPoolSpec,
    pub dockerfile: Option<&'a str>,
    pub has_revision: bool,
    /// Whether someone has started a build, and so is waiting.
    pub is_asked_for: bool,
    pub now: Duration,
}

impl Edits {
    /// How much longer to wait for further edits, if at all.
    pub fn settle(&mut self, facts: &SettleFacts<'_>) -> Option<Duration> {
        let spec = facts.spec;
        let inputs = json!([
            facts.configs,
            facts.node_configs,
            spec.base_image,
            spec.packages,
            spec.dockerfile,
            spec.build_context,
            spec.build_inputs,
            spec.secret_paths,
            facts.dockerfile
        ]);
        let before = self.inputs.replace(inputs.to_string());

        // After a restart there has been no edit to wait out.
        let is_restart = before.is_none() && facts.has_revision;
        if before != self.inputs && !is_restart {
            let first = self.unsettled.map_or(facts.now, |(first, _)| first);
            self.unsettled = Some((first, facts.now));
        }

        let (first, last) = self.unsettled?;
        let settle = spec.settle.duration();
        let quiet_at = last.saturating_add(settle);
        let latest = first.saturating_add(settle.saturating_mul(LONGEST_SETTLE));

        let left = quiet_at.min(latest).saturating_sub(facts.now);
        if left.is_zero() || facts.is_asked_for {
            self.unsettled = None;
            return None;
        }

        Some(left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is left to wait at each of these looks, with the default `settle` of two seconds.
    fn waits(has_revision: bool, looks: &[(u64, &str)]) -> Vec<Option<u64>> {
        let mut edits = Edits::default();
        let spec = LayeredPoolSpec::default();

        let look = |&(second, configs): &(u64, &str)| {
            let now = Duration::from_secs(second);
            let facts = SettleFacts {
                configs,
                node_configs: "",
                spec: &spec,
                dockerfile: None,
                has_revision,
                is_asked_for: false,
                now,
            };
            edits.settle(&facts).map(|left| left.as_secs())
        };
        looks.iter().map(look).collect()
    }

    #[test]
    fn each_edit_starts_the_wait_again() {
        let looks = [(0, "a"), (1, "b"), (2, "b"), (3, "b"), (4, "b")];

        assert_eq!(
            waits(false, &looks),
            [Some(2), Some(2), Some(1), None, None]
        );
    }

    #[test]
    fn a_restart_waits_for_nothing_and_steady_edits_do_not_starve_the_pool() {
        let looks = [(0, "a"), (10, "b"), (29, "c"), (30, "d")];

        assert_eq!(waits(true, &looks), [None, Some(2), Some(1), None]);
    }
}
