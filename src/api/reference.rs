//! Image references that are pinned by digest.
//!
//! Revisions and node annotations hold only these. `image_name` has the looser names that users
//! write.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// `registry/repository@sha256:…`, checked, and so safe as an argument or in a Containerfile.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ImageRef(String);

const DIGEST_LEN: usize = "sha256:".len() + 64;

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not an image pinned by digest; write it as \
     registry/repository@sha256:<64 hex digits>"
)]
pub struct BadImageRef(String);

impl ImageRef {
    pub fn new(repository: &str, digest: &str) -> Result<Self, BadImageRef> {
        format!("{repository}@{digest}").parse()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The registry and repository, without the digest.
    pub fn repository(&self) -> &str {
        &self.0[..self.0.len() - DIGEST_LEN - 1]
    }

    /// `sha256:…`
    pub fn digest(&self) -> &str {
        &self.0[self.0.len() - DIGEST_LEN..]
    }

    /// The first twelve hex digits, for people.
    pub fn short(&self) -> &str {
        &self.digest()["sha256:".len()..][..12]
    }
}

impl FromStr for ImageRef {
    type Err = BadImageRef;

    fn from_str(text: &str) -> Result<Self, BadImageRef> {
        match text.split_once("@sha256:") {
            Some((repository, hex)) if is_repository(repository) && is_sha256(hex) => {
                Ok(Self(text.to_owned()))
            }
            _ => Err(BadImageRef(text.to_owned())),
        }
    }
}

fn is_repository(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-/:[]".contains(&byte);
    let starts_like_a_host = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[');
    let has_odd_part = name.split('/').any(|part| matches!(part, "" | "." | ".."));
    let last_part = name.rsplit('/').next().unwrap_or(name);
    let has_tag = last_part.contains(':');

    name.bytes().all(is_allowed) && starts_like_a_host && !has_odd_part && !has_tag
}

fn is_sha256(hex: &str) -> bool {
    hex.len() == 64 && hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for ImageRef {
    type Error = BadImageRef;

    fn try_from(text: String) -> Result<Self, BadImageRef> {
        text.parse()
    }
}

impl From<ImageRef> for String {
    fn from(image: ImageRef) -> String {
        image.0
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl JsonSchema for ImageRef {
    fn schema_name() -> Cow<'static, str> {
        "ImageRef".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^[^@ ]+@sha256:[0-9a-f]{64}$"})
    }
}

#[cfg(test)]
impl ImageRef {
    /// A distinct image for each number.
    pub fn numbered(number: u64) -> Self {
        let hex = super::sha256_hex(&number.to_be_bytes());
        Self(format!("registry.example/os@sha256:{hex}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_into_repository_and_digest() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        let image = ImageRef::new("localhost:5000/a/b", &digest).unwrap();
        assert_eq!(image.repository(), "localhost:5000/a/b");
        assert_eq!(image.digest(), digest);
        assert_eq!(image.short(), "abababababab");
    }

    #[test]
    fn refuses_what_could_be_read_as_something_else() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        for name in [
            "",
            "-flag",
            "a b",
            "r/a:tag",
            "r/a\nRUN x",
            "r/../a",
            "r//a",
        ] {
            assert!(ImageRef::new(name, &digest).is_err(), "{name:?}");
        }
        assert!(ImageRef::new("r/a", "sha256:abc").is_err());
    }
}
