//! Image names as users write them.
//!
//! A [`Name`] has a tag or a digest, and is what the registry client takes. Once the digest is
//! known it becomes an [`ImageRef`], which is what gets recorded and sent to nodes.

use std::fmt;
use std::net::{IpAddr, SocketAddrV6};
use std::str::FromStr;

use anyhow::{Result, ensure};

use crate::api::reference::ImageRef;

const DEFAULT_HOST: &str = "docker.io";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub host: String,
    pub path: String,
    /// A tag, or `sha256:…`.
    pub reference: String,
}

impl Name {
    pub fn repository(&self) -> String {
        format!("{}/{}", self.host, self.path)
    }

    pub fn is_pinned(&self) -> bool {
        self.reference.contains(':')
    }

    /// Another tag or digest of the same repository.
    pub fn at(&self, reference: &str) -> Self {
        Self {
            reference: reference.to_owned(),
            ..self.clone()
        }
    }

    pub fn pinned(&self, digest: &str) -> Result<ImageRef> {
        Ok(ImageRef::new(&self.repository(), digest)?)
    }
}

/// oci-spec can parse a name, but compiling its regular expression takes longer than all the rest
/// of `laminate build`, and some 20 MB. A test holds this parser to that one.
impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let whole = text.strip_prefix("docker://").unwrap_or(text);
        let (tagged, digest) = split_digest(whole);
        let (repository, tag) = split_tag(tagged);
        let (host, path) = split_host(repository);

        let is_valid = is_host(host)
            && is_path(path)
            && tag.is_none_or(is_tag)
            && digest.is_none_or(is_digest);
        ensure!(
            is_valid,
            "{text:?} is not an image name; write it in lower case, as registry/repository:tag or \
             registry/repository@sha256:…"
        );

        let is_official_image = host == DEFAULT_HOST && !path.contains('/');
        let path = if is_official_image {
            format!("library/{path}")
        } else {
            path.to_owned()
        };

        Ok(Self {
            host: host.to_owned(),
            path,
            reference: digest.or(tag).unwrap_or("latest").to_owned(),
        })
    }
}

fn split_digest(text: &str) -> (&str, Option<&str>) {
    match text.split_once('@') {
        Some((rest, digest)) => (rest, Some(digest)),
        None => (text, None),
    }
}

/// A colon before a slash begins a port, and no tag.
fn split_tag(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
        _ => (text, None),
    }
}

/// As for Docker, the first part is a host only if it looks like one.
fn split_host(repository: &str) -> (&str, &str) {
    match repository.split_once('/') {
        Some(("index.docker.io", path)) => (DEFAULT_HOST, path),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => (DEFAULT_HOST, repository),
    }
}

fn is_host(host: &str) -> bool {
    if host.starts_with('[') {
        let with_port = [host.to_owned(), format!("{host}:0")];
        return with_port
            .iter()
            .any(|text| text.parse::<SocketAddrV6>().is_ok())
            && !host.contains('%');
    }

    let (name, port) = host.split_once(':').unwrap_or((host, "0"));
    let is_label = |label: &str| {
        !label.starts_with('-')
            && !label.ends_with('-')
            && consists_of(label, |c| c.is_ascii_alphanumeric() || c == '-')
    };

    let is_address = name.split('.').all(is_label) && consists_of(port, |c| c.is_ascii_digit());
    is_address || is_path(host)
}

fn is_path(path: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator =
        |between: &str| matches!(between, "." | "_" | "__") || between.chars().all(|c| c == '-');
    let is_part = |part: &str| {
        part.starts_with(is_plain)
            && part.ends_with(is_plain)
            && part.split(is_plain).all(is_separator)
    };

    path.len() <= 255 && path.split('/').all(is_part)
}

fn is_tag(tag: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    tag.len() <= 128 && !tag.starts_with(['.', '-']) && consists_of(tag, is_allowed)
}

fn is_digest(digest: &str) -> bool {
    digest
        .strip_prefix("sha256:")
        .is_some_and(|hex| hex.len() == 64 && consists_of(hex, |c| c.is_ascii_hexdigit()))
}

fn consists_of(text: &str, is_allowed: impl Fn(char) -> bool) -> bool {
    !text.is_empty() && text.chars().all(is_allowed)
}

impl From<&ImageRef> for Name {
    fn from(image: &ImageRef) -> Self {
        let (host, path) = image
            .repository()
            .split_once('/')
            .unwrap_or((DEFAULT_HOST, image.repository()));
        Self {
            host: host.to_owned(),
            path: path.to_owned(),
            reference: image.digest().to_owned(),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.is_pinned() { '@' } else { ':' };

        write!(
            f,
            "{}/{}{separator}{}",
            self.host, self.path, self.reference
        )
    }
}

pub fn is_loopback(host: &str) -> bool {
    // The last colon may be within an IPv6 address, in brackets.
    let name = match host.rsplit_once(':') {
        Some((name, port)) if !port.contains(']') => name,
        _ => host,
    };
    if name == "localhost" {
        return true;
    }

    let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
    address.is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed_by_oci_spec(text: &str) -> Option<Name> {
        let name: oci_spec::distribution::Reference = text.parse().ok()?;

        Some(Name {
            host: name.registry().into(),
            path: name.repository().into(),
            reference: name.digest().or(name.tag()).unwrap().into(),
        })
    }

    #[test]
    fn fills_in_what_docker_would_and_prefers_the_digest() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, full) in [
            ("fedora", "docker.io/library/fedora:latest".to_owned()),
            ("[fd00::1]:5000/a", "[fd00::1]:5000/a:latest".to_owned()),
            ("[::1]/a:b", "[::1]/a:b".to_owned()),
            ("localhost:5000/a/b:c", "localhost:5000/a/b:c".to_owned()),
            (
                &format!("r.example/a:tag@{digest}"),
                format!("r.example/a@{digest}"),
            ),
        ] {
            assert_eq!(text.parse::<Name>().unwrap().to_string(), full);
        }
        assert!("r.example/a b".parse::<Name>().is_err());
    }

    #[test]
    fn agrees_with_oci_spec_on_every_short_run_of_pieces() {
        let digest = format!("@sha256:{}", "a".repeat(64));
        let pieces = [
            "a",
            "a/b",
            ":5",
            ".",
            "-",
            "_",
            "/",
            ":",
            "@",
            " ",
            "localhost",
            "index.docker.io/",
            &digest,
        ];

        let mut texts = vec![String::new()];
        for _ in 0..4 {
            texts = texts
                .iter()
                .flat_map(|text| pieces.map(|piece| format!("{text}{piece}")))
                .collect();
            // A name that starts wrongly is wrong whatever follows.
            texts.retain(|text| text.len() == 1 || text.starts_with(char::is_alphanumeric));

            for text in &texts {
                assert_eq!(
                    text.parse::<Name>().ok(),
                    parsed_by_oci_spec(text),
                    "{text}"
                );
            }
        }

        assert!("R.example/a:V1".parse::<Name>().is_ok());
        for text in [
            "r.example/A",
            "r.example/a:é",
            "r.example/a@sha256:abc",
            &format!("a:{}", "b".repeat(129)),
        ] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_name_that_only_looks_local_is_not() {
        for host in ["127.0.0.1:5000", "localhost", "[::1]:5000"] {
            assert!(is_loopback(host), "{host}");
        }
        for host in ["127.0.0.1.example.com", "localhost.example:1"] {
            assert!(!is_loopback(host), "{host}");
        }
    }
}
