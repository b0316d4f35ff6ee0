//! Two statuses of a LayeredPool → the events that tell of the change.

use super::faults::FAULT_CONDITIONS;
use crate::api::condition;
use crate::api::event::Event;
use crate::api::layered_pool::{IN_PROGRESS, LayeredPoolStatus};
use crate::api::pool;
use crate::api::wait::Wait;

pub fn between(
    old: &LayeredPoolStatus,
    new: &LayeredPoolStatus,
    wait: Option<&Wait>,
) -> Vec<Event> {
    let mut events = Vec::new();

    if old.mode != new.mode {
        events.push(Event::normal(
            "ModeChosen",
            format!("mode {}: {}", new.mode, new.mode_reason),
        ));
    }

    for kind in FAULT_CONDITIONS.into_iter().chain([pool::CONFIG_WARNINGS]) {
        let Some(now) = condition::holding(&new.conditions, kind) else {
            continue;
        };
        let before = condition::holding(&old.conditions, kind);

        if before.is_none_or(|before| before.message != now.message) {
            events.push(Event::warning(kind, &now.message));
        }
    }

    let last_reason =
        condition::holding(&old.conditions, IN_PROGRESS).map(|before| before.reason.as_str());
    if let Some(wait) = wait
        && wait.is_news()
        && last_reason != Some(wait.reason())
    {
        events.push(Event::normal(wait.reason(), wait.to_string()));
    }

    events
}
