//! Image names as users write them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Result, anyhow};

use crate::api::reference::ImageRef;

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
        Self { reference: reference.to_owned(), ..self.clone() }
    }

    pub fn pinned(&self, digest: &str) -> Result<ImageRef> {
        Ok(ImageRef::new(&self.repository(), digest)?)
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed: oci_spec::distribution::Reference = text.strip_prefix("docker://").unwrap_or(text).parse().map_err(|_| {
            anyhow!("{text:?} is not an image name; write it in lower case, as registry/repository:tag or registry/repository@sha256:…")
        })?;
        Ok(Self {
            host: parsed.registry().to_owned(),
            path: parsed.repository().to_owned(),
            reference: parsed.digest().or(parsed.tag()).unwrap_or("latest").to_owned(),
        })
    }
}

impl From<&ImageRef> for Name {
    fn from(image: &ImageRef) -> Self {
        let (host, path) = image.repository().split_once('/').unwrap_or(("docker.io", image.repository()));
        Self { host: host.to_owned(), path: path.to_owned(), reference: image.digest().to_owned() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}{}{}", self.host, self.path, if self.is_pinned() { '@' } else { ':' }, self.reference)
    }
}

pub fn is_loopback(host: &str) -> bool {
    let name = host.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(host, |(name, _)| name);
    name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fills_in_what_docker_would_and_prefers_the_digest() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, full) in [
            ("fedora", "docker.io/library/fedora:latest".to_owned()),
            ("localhost:5000/a/b:c", "localhost:5000/a/b:c".to_owned()),
            (&format!("r.example/a:tag@{digest}"), format!("r.example/a@{digest}")),
        ] {
            assert_eq!(text.parse::<Name>().unwrap().to_string(), full);
        }
        assert!("r.example/a b".parse::<Name>().is_err());
    }

    #[test]
    fn a_name_that_only_looks_local_is_not() {
        assert!(is_loopback("127.0.0.1:5000") && is_loopback("localhost") && is_loopback("[::1]:5000"));
        assert!(!is_loopback("127.0.0.1.example.com") && !is_loopback("localhost.example:1"));
    }
}
