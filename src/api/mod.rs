//! Resource types, and every label and annotation name.

pub mod build;
pub mod build_settings;
pub mod condition;
pub mod disruption;
pub mod image_name;
pub mod layered_pool;
pub mod machine_config;
pub mod names;
pub mod node;
pub mod pool;
pub mod reference;
pub mod revision;
pub mod rollout;
pub mod settings;
pub mod span;
pub mod stream;

use sha2::{Digest, Sha256};

/// The SHA-256 of `bytes` in lower-case hex.
pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Reads a stored JSON document, after checking that its `version` is one that this release knows.
pub fn versioned<T: serde::de::DeserializeOwned>(
    what: &str,
    known: u32,
    bytes: &[u8],
) -> anyhow::Result<T> {
    use anyhow::Context;
    #[derive(serde::Deserialize)]
    struct Header {
        version: u32,
    }
    let malformed = || format!("{what} is malformed");
    let Header { version } = serde_json::from_slice(bytes).with_context(malformed)?;
    anyhow::ensure!(
        version == known,
        "{what} has format {version} and this laminate reads {known}; upgrade laminate"
    );
    serde_json::from_slice(bytes).with_context(malformed)
}

/// Locks even after a panic elsewhere: no lock here guards data that a panic could leave half changed.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// `1 file`, `2 files`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>], shown: usize) -> String {
    let listed = names
        .iter()
        .take(shown)
        .map(AsRef::as_ref)
        .collect::<Vec<_>>()
        .join(", ");
    if names.len() > shown {
        format!("{listed} and {} more", names.len() - shown)
    } else {
        listed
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
    let mut line = String::new();
    for cause in error.chain() {
        let text = match cause.downcast_ref::<kube::Error>() {
            Some(kube::Error::Api(status)) => {
                line.push_str(if line.is_empty() { "" } else { ": " });
                return line + &status.message;
            }
            _ => cause.to_string(),
        };
        if !line.contains(&text) {
            line.push_str(if line.is_empty() { "" } else { ": " });
            line.push_str(&text);
        }
    }
    line
}

#[cfg(test)]
mod tests {
    #[test]
    fn clipping_keeps_whole_characters_within_the_limit() {
        assert_eq!(super::clip("äöüäöü", 8), "äö…");
        assert_eq!(super::clip("short", 5), "short");
    }
}
