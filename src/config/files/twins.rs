//! Keeps one of a Butane file and what was made of it, which people often store side by side.
//!
//! Merging both would give every kernel argument and append twice. They are known by their name.
//! A MachineConfig wins, since kubectl applies that, and Butane wins over bare Ignition.

use std::collections::BTreeMap;

use super::Candidate;
use crate::config::source::Fetched;
use crate::config::{Input, check};

/// Returns a warning for each that is dropped, unless it means the same as the one that is kept.
pub fn drop_twins(candidates: &mut Vec<Candidate>) -> Vec<String> {
    let mut winners: BTreeMap<&str, &Input> = BTreeMap::new();
    for Candidate { input, .. } in candidates.iter() {
        let winner = winners.entry(&input.name).or_insert(input);
        if input.form() < winner.form() {
            *winner = input;
        }
    }

    let mut are_kept = Vec::new();
    let mut warnings = Vec::new();
    for candidate in candidates.iter() {
        let winner = winners[candidate.input.name.as_str()];
        let is_kept = candidate.input.form() == winner.form();

        are_kept.push(is_kept);
        if !is_kept {
            warnings.extend(warning(candidate, winner));
        }
    }

    let mut are_kept = are_kept.into_iter();
    candidates.retain(|_| are_kept.next() == Some(true));

    warnings
}

fn warning(dropped: &Candidate, winner: &Input) -> Option<String> {
    let doubt = match dropped.errors.messages().first() {
        Some(error) => format!("the two cannot be compared: {error}"),
        None if mean_the_same(&dropped.input, winner) => return None,
        None => "the two differ; make the one from the other again, or rename one".to_owned(),
    };

    Some(format!(
        "{}: skipped, since {} has a config named {} too, and {doubt}",
        dropped.input.file(),
        winner.file(),
        winner.name
    ))
}

fn mean_the_same(one: &Input, other: &Input) -> bool {
    one.spec == other.spec || meaning(one).is_some_and(|one| Some(one) == meaning(other))
}

fn meaning(input: &Input) -> Option<Vec<u8>> {
    let checked = check(std::slice::from_ref(input)).ok()?;

    Some(checked.merge(&Fetched::new()).ok()?.rendered.to_bytes())
}
