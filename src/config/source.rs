//! Where a file's bytes come from, and how they are decompressed and verified.
//!
//! `decode` unpacks inline contents at once. Remote ones are unpacked in `merge`, once the caller
//! has fetched them.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use sha2::{Digest, Sha256, Sha512};

pub use super::budget::{Budget, MAX_FILE_BYTES};

#[derive(Clone, Debug)]
pub enum Source {
    Inline(Bytes),
    Remote(Box<Remote>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remote {
    /// The config and field, for messages.
    pub place: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    pub packing: Packing,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Packing {
    pub gzip: bool,
    /// `sha256-…` or `sha512-…`, of the decompressed bytes.
    pub hash: Option<String>,
}

/// Remote files as they were served.
pub type Fetched = BTreeMap<Remote, Bytes>;

impl Source {
    pub fn into_bytes(self, fetched: &Fetched, budget: &mut Budget) -> Result<Bytes> {
        match self {
            Self::Inline(bytes) => Ok(bytes),
            Self::Remote(remote) => remote.unpack(fetched, budget).context(remote.place),
        }
    }
}

impl Remote {
    fn unpack(&self, fetched: &Fetched, budget: &mut Budget) -> Result<Bytes> {
        let served = fetched.get(self).context("it was not fetched")?;

        self.packing.unpack(served.clone(), budget)
    }
}

impl Packing {
    pub fn unpack(&self, packed: Bytes, budget: &mut Budget) -> Result<Bytes> {
        let bytes = if self.gzip { gunzip(&packed)? } else { packed };
        budget.spend(bytes.len())?;

        if let Some(expected) = &self.hash {
            verify(&bytes, expected)?;
        }

        Ok(bytes)
    }
}

fn verify(bytes: &[u8], expected: &str) -> Result<()> {
    let (function, digits) = expected.split_once('-').unwrap_or_default();
    let actual = match function {
        "sha256" => hex::encode(Sha256::digest(bytes)),
        "sha512" => hex::encode(Sha512::digest(bytes)),
        _ => bail!("verification.hash is {expected:?}; write sha256-HEX or sha512-HEX"),
    };

    // The real hash is not given: it would let a short secret be guessed.
    ensure!(
        actual.eq_ignore_ascii_case(digits),
        "the contents do not match verification.hash; \
         compute it again with {function}sum, after decompression"
    );

    Ok(())
}

/// Stops just past the limit, so that a small input cannot fill memory.
fn gunzip(packed: &[u8]) -> Result<Bytes> {
    let mut decoder = MultiGzDecoder::new(packed).take(MAX_FILE_BYTES as u64 + 1);
    let mut bytes = Vec::new();
    let outcome = decoder.read_to_end(&mut bytes);

    ensure!(
        outcome.is_ok() && !packed.is_empty(),
        "compression is gzip, but the contents are not; compress them, or remove that field"
    );

    Ok(bytes.into())
}
