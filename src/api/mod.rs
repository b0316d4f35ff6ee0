//! Resource types, and every label and annotation name.
//!
//! This is the lowest module, so it also has the few helpers for text and time that all share.

pub mod build;
pub mod build_settings;
pub mod condition;
pub mod disruption;
pub mod error;
pub mod event;
pub mod fault;
pub mod image_name;
pub mod layered_pool;
pub mod machine_config;
pub mod names;
pub mod node;
pub mod node_config;
pub mod parsed;
pub mod pool;
pub mod probe;
pub mod reference;
pub mod revision;
pub mod rollout;
pub mod settings;
pub mod span;
pub mod stream;
pub mod turn;
pub mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

/// The SHA-256 of `bytes` in lower-case hex.
pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Reads a stored JSON document, after checking that this release knows its `version`.
pub fn versioned<T: DeserializeOwned>(what: &str, known: u32, bytes: &[u8]) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Header {
        version: u32,
    }

    let malformed = || format!("{what} is malformed");
    let Header { version } = serde_json::from_slice(bytes).with_context(malformed)?;
    ensure!(
        version == known,
        "{what} has format {version} and this laminate reads {known}; upgrade laminate"
    );

    serde_json::from_slice(bytes).with_context(malformed)
}

/// Locks even after a panic elsewhere: no lock here guards data that one could leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As Kubernetes stores times.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

/// Zero if `later` is not.
pub fn time_between(earlier: Timestamp, later: Timestamp) -> Duration {
    Duration::try_from(later.duration_since(earlier)).unwrap_or_default()
}

/// `1 file`, `2 files`.
pub fn count(number: usize, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };

    format!("{number} {noun}{plural}")
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>], shown: usize) -> String {
    let listed: Vec<&str> = names.iter().take(shown).map(AsRef::as_ref).collect();
    let listed = listed.join(", ");

    match names.len().saturating_sub(shown) {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}

/// The longest prefix of `text` within `limit` bytes, ending in `…` if anything was cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }

    let end = text.floor_char_boundary(limit.saturating_sub('…'.len_utf8()));
    format!("{}…", &text[..end])
}

/// An error and its causes on one line. Many libraries repeat a cause in their own message;
/// those repeats are left out, and so is the dump that kube appends to a refusal.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();

    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            parts.push(status.message.clone());
            break;
        }

        let text = cause.to_string();
        if !parts.join(": ").contains(&text) {
            parts.push(text);
        }
    }

    parts.join(": ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn clipping_keeps_whole_characters_within_the_limit() {
        assert_eq!(super::clip("äöüäöü", 8), "äö…");
        assert_eq!(super::clip("short", 5), "short");
    }
}
