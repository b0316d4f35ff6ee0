//! Where a file's bytes come from, and the limits on how many there may be.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use sha2::{Digest, Sha256, Sha512};

const MIB: usize = 1 << 20;
/// One file, after decompression.
pub const MAX_FILE_BYTES: usize = 64 * MIB;
/// All files of all configs, after decompression.
const MAX_TOTAL_BYTES: usize = 256 * MIB;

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

/// How many bytes of content have been let in.
#[derive(Debug, Default)]
pub struct Budget(usize);

impl Budget {
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        let cure = "ship large files in the base image or the Dockerfile";
        ensure!(
            bytes <= MAX_FILE_BYTES,
            "the contents exceed the limit of {} MiB; {cure}",
            MAX_FILE_BYTES / MIB
        );
        self.0 += bytes;
        ensure!(
            self.0 <= MAX_TOTAL_BYTES,
            "all files together exceed the limit of {} MiB; {cure}",
            MAX_TOTAL_BYTES / MIB
        );
        Ok(())
    }
}

impl Source {
    pub fn into_bytes(self, fetched: &Fetched, budget: &mut Budget) -> Result<Bytes> {
        match self {
            Self::Inline(bytes) => Ok(bytes),
            Self::Remote(remote) => {
                let served = fetched.get(&remote).context("it was not fetched");
                served
                    .and_then(|served| remote.packing.unpack(served.clone(), budget))
                    .context(remote.place)
            }
        }
    }
}

impl Packing {
    pub fn unpack(&self, packed: Bytes, budget: &mut Budget) -> Result<Bytes> {
        let bytes = if self.gzip { gunzip(&packed)? } else { packed };
        budget.spend(bytes.len())?;
        if let Some(expected) = &self.hash {
            let (function, digits) = expected.split_once('-').unwrap_or_default();
            let actual = match function {
                "sha256" => hex::encode(Sha256::digest(&bytes)),
                "sha512" => hex::encode(Sha512::digest(&bytes)),
                _ => bail!("verification.hash is {expected:?}; write sha256-HEX or sha512-HEX"),
            };
            // The real hash is not given: it would let a short secret be guessed.
            ensure!(
                actual.eq_ignore_ascii_case(digits),
                "the contents do not match verification.hash; compute it again with {function}sum, after decompression"
            );
        }
        Ok(bytes)
    }
}

/// Stops just past the limit, so that a small input cannot fill memory.
fn gunzip(packed: &[u8]) -> Result<Bytes> {
    let mut bytes = Vec::new();
    let read = flate2::read::MultiGzDecoder::new(packed)
        .take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes);
    match read {
        Ok(_) if !packed.is_empty() => Ok(bytes.into()),
        _ => bail!(
            "compression is gzip, but the contents are not; compress them, or remove that field"
        ),
    }
}
