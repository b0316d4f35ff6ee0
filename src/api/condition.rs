//! Status conditions, in the shape that pools and LayeredPools share.
//!
//! A pass works its conditions out afresh, and [`merge`] keeps the times of those that stay the
//! same, so that an unchanged status is not written.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Keeps a status small when a message quotes a log or lists many nodes.
const MESSAGE_LIMIT: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    /// Which condition it is.
    #[serde(rename = "type")]
    pub kind: String,
    /// `True` or `False`.
    pub status: String,
    /// Why, in one word for scripts.
    pub reason: String,
    /// Why, for people.
    pub message: String,
    /// When `status` last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Timestamp>,
}

impl Condition {
    pub fn new(kind: &str, holds: bool, reason: &str, message: &str) -> Self {
        Self {
            kind: kind.to_owned(),
            status: if holds { "True" } else { "False" }.to_owned(),
            reason: reason.to_owned(),
            message: super::clip(message, MESSAGE_LIMIT),
            last_transition_time: None,
        }
    }

    pub fn holds(&self) -> bool {
        self.status == "True"
    }
}

/// The condition of this type, if it is true.
pub fn holding<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|c| c.kind == kind && c.holds())
}

/// `old` with `new` laid over it. Other writers' conditions stay, and a time moves only with its
/// status.
pub fn merge(old: &[Condition], new: Vec<Condition>, now: Timestamp) -> Vec<Condition> {
    // Kubernetes keeps these times in whole seconds.
    let now = Timestamp::from_second(now.as_second()).unwrap_or(now);

    let mut merged = old.to_vec();
    for mut condition in new {
        condition.last_transition_time = Some(now);

        let Some(existing) = merged.iter_mut().find(|other| other.kind == condition.kind) else {
            merged.push(condition);
            continue;
        };
        if existing.status == condition.status && existing.last_transition_time.is_some() {
            condition.last_transition_time = existing.last_transition_time;
        }
        *existing = condition;
    }

    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_moves_only_with_its_status() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let foreign = Condition::new("Other", true, "", "");
        let first = merge(
            std::slice::from_ref(&foreign),
            vec![Condition::new("A", true, "", "x")],
            at(1),
        );
        let same = merge(&first, vec![Condition::new("A", true, "", "y")], at(2));
        let flipped = merge(&same, vec![Condition::new("A", false, "", "y")], at(3));

        assert_eq!(same[1].last_transition_time, Some(at(1)));
        assert_eq!(flipped[1].last_transition_time, Some(at(3)));
        assert_eq!(flipped[0], foreign);
    }
}
