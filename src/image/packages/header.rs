//! An RPM header, as the database stores it for each package.
//!
//! ```text
//! counts    the number of entries, and the length of the data
//! entries   each a tag, a type, an offset in the data, and a count
//! data      strings that end in NUL, and numbers
//! ```
//!
//! Every number has 32 bits, and is big-endian.

use anyhow::{Context, Result, ensure};

use super::{Manager, Package};

const NAME: u32 = 1000;
const VERSION: u32 = 1001;
const RELEASE: u32 = 1002;
const EPOCH: u32 = 1003;
const ARCH: u32 = 1022;
const SOURCE_RPM: u32 = 1044;

const NUMBER_TYPE: u32 = 4;
const STRING_TYPE: u32 = 6;

const COUNTS_BYTES: usize = 8;
const ENTRY_BYTES: usize = 16;

/// What `rpm` prints for a signing key, which has no architecture.
const NO_ARCH: &str = "(none)";
const CUT_SHORT: &str = "its header is cut short";

struct Header<'a> {
    entries: &'a [u8],
    data: &'a [u8],
}

pub fn package(blob: &[u8]) -> Result<Package> {
    let header = Header::parse(blob)?;

    let name = header.text(NAME)?.context("it has no name")?;
    let version = header.text(VERSION)?.context("it has no version")?;
    let release = header.text(RELEASE)?.context("it has no release")?;

    let version = match header.number(EPOCH)? {
        Some(epoch) => format!("{epoch}:{version}-{release}"),
        None => format!("{version}-{release}"),
    };

    Ok(Package {
        name,
        arch: header.text(ARCH)?.unwrap_or_else(|| NO_ARCH.to_owned()),
        manager: Manager::Rpm,
        version,
        source: header.text(SOURCE_RPM)?.unwrap_or_default(),
    })
}

impl<'a> Header<'a> {
    fn parse(blob: &'a [u8]) -> Result<Self> {
        let entry_count = number_at(blob, 0)? as usize;
        let data_length = number_at(blob, 4)? as usize;

        let (entries, rest) = blob[COUNTS_BYTES..]
            .split_at_checked(entry_count.saturating_mul(ENTRY_BYTES))
            .context(CUT_SHORT)?;
        let data = rest.get(..data_length).context(CUT_SHORT)?;

        Ok(Self { entries, data })
    }

    fn text(&self, tag: u32) -> Result<Option<String>> {
        let Some(value) = self.value(tag, STRING_TYPE)? else {
            return Ok(None);
        };

        let end = value.iter().position(|byte| *byte == 0);
        let bytes = &value[..end.context(CUT_SHORT)?];
        Ok(Some(String::from_utf8_lossy(bytes).into_owned()))
    }

    fn number(&self, tag: u32) -> Result<Option<u32>> {
        let value = self.value(tag, NUMBER_TYPE)?;

        value.map(|value| number_at(value, 0)).transpose()
    }

    /// The data from the start of a tag's value.
    fn value(&self, tag: u32, expected_type: u32) -> Result<Option<&'a [u8]>> {
        for entry in self.entries.chunks(ENTRY_BYTES) {
            if number_at(entry, 0)? != tag {
                continue;
            }

            let has_type = number_at(entry, 4)? == expected_type;
            ensure!(has_type, "tag {tag} of its header has the wrong type");

            let offset = number_at(entry, 8)? as usize;
            return self.data.get(offset..).context(CUT_SHORT).map(Some);
        }

        Ok(None)
    }
}

fn number_at(bytes: &[u8], offset: usize) -> Result<u32> {
    let number = bytes.get(offset..).and_then(<[u8]>::first_chunk);

    Ok(u32::from_be_bytes(*number.context(CUT_SHORT)?))
}
