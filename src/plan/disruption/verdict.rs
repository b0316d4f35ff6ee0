//! What a change takes, gathered from the rule of each path that it touches.

use std::collections::BTreeSet;

use super::conditions::Unless;
use super::rules::Rule;
use super::step::Step;
use crate::api::disruption::Disruption;

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub disruption: Disruption,
    /// Which change needs that.
    pub reason: String,
    pub steps: Vec<Step>,
    /// A node on which one of these holds reboots instead. See [`super::settle`].
    pub unless: Vec<Unless>,
    /// Whether this is a reboot that the extended rules could spare. Only [`super::between`] says.
    pub is_live_if_extended: bool,
}

impl Verdict {
    pub fn reboot(reason: impl Into<String>) -> Self {
        Self {
            disruption: Disruption::Reboot,
            reason: reason.into(),
            ..Self::nothing()
        }
    }

    pub fn nothing() -> Self {
        Self {
            disruption: Disruption::None,
            reason: "nothing on the host changes".to_owned(),
            steps: Vec::new(),
            unless: Vec::new(),
            is_live_if_extended: false,
        }
    }

    /// Each condition once, in words that read on from "unless".
    pub fn conditions(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let all = self
            .unless
            .iter()
            .map(|unless| unless.condition.to_string());

        all.filter(|words| seen.insert(words.clone())).collect()
    }

    pub(super) fn add_rule(&mut self, path: &str, rule: Rule) {
        self.raise(rule.disruption, || format!("{path} changes"));
        self.add_steps(&rule.steps);

        self.unless
            .extend(rule.unless.into_iter().map(|condition| Unless {
                path: path.to_owned(),
                condition,
            }));
    }

    pub(super) fn raise(&mut self, disruption: Disruption, reason: impl FnOnce() -> String) {
        if disruption > self.disruption {
            self.disruption = disruption;
            self.reason = reason();
        }
    }

    /// A step that two rules share runs once, at its later place, so that it still follows what
    /// either puts first.
    pub(super) fn add_steps(&mut self, steps: &[Step]) {
        self.steps.retain(|step| !steps.contains(step));
        self.steps.extend_from_slice(steps);
    }
}
