//! Layers as bytes: tars that come out the same every time, and ways to read anyone's.

use std::collections::BTreeMap;
use std::io::{BufRead, Read, Write};

use anyhow::{Result, ensure};
use bytes::Bytes;
use tar::{EntryType, Header};

use crate::api::sha256_hex;
use crate::config::paths;

pub const WHITEOUT: &str = ".wh.";
pub const OPAQUE: &str = ".wh..wh..opq";
/// The compressor's output depends on the size of the pieces that it is fed.
const GZIP_BLOCK: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub body: Body,
    pub mode: u32,
    pub owner: (u32, u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    File(Bytes),
    Directory,
    Link(String),
    Whiteout,
}

#[derive(Clone, Debug)]
pub struct Blob {
    pub bytes: Bytes,
    /// `sha256:…`
    pub digest: String,
}

#[derive(Clone, Debug)]
pub struct Packed {
    pub gzip: Blob,
    /// The digest of the tar.
    pub diff_id: String,
}

impl Blob {
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self {
            digest: format!("sha256:{}", sha256_hex(&bytes)),
            bytes,
        }
    }
}

impl Member {
    pub fn file(bytes: impl Into<Bytes>) -> Self {
        Self {
            body: Body::File(bytes.into()),
            mode: 0o644,
            owner: (0, 0),
        }
    }
}

/// `members` are by absolute path.
pub fn tar(members: &BTreeMap<String, Member>) -> Result<Vec<u8>> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, member) in members {
        let mut header = Header::new_gnu();
        header.set_mode(member.mode);
        header.set_uid(member.owner.0.into());
        header.set_gid(member.owner.1.into());
        header.set_mtime(0);
        let (directory, name) = paths::split(path);
        let (kind, name, data): (EntryType, String, &[u8]) = match &member.body {
            Body::File(bytes) => (EntryType::Regular, path.clone(), bytes),
            Body::Directory => (EntryType::Directory, format!("{path}/"), b""),
            Body::Whiteout => (
                EntryType::Regular,
                format!("{directory}/{WHITEOUT}{name}"),
                b"",
            ),
            Body::Link(target) => {
                set_link(&mut builder, &mut header, target)?;
                (EntryType::Symlink, path.clone(), b"")
            }
        };
        header.set_entry_type(kind);
        header.set_size(data.len() as u64);
        builder.append_data(&mut header, name.trim_start_matches('/'), data)?;
    }
    Ok(builder.into_inner()?)
}

/// Keeps the target byte for byte; the tar crate's own way tidies it.
fn set_link(builder: &mut tar::Builder<Vec<u8>>, header: &mut Header, target: &str) -> Result<()> {
    if header.set_link_name_literal(target).is_err() {
        builder.append_pax_extensions([("linkpath", target.as_bytes())])?;
        header.set_link_name_literal("long")?;
    }
    Ok(())
}

pub fn pack(members: &BTreeMap<String, Member>) -> Result<Packed> {
    let tar = Blob::new(tar(members)?);
    Ok(Packed {
        gzip: Blob::new(gzip(&tar.bytes)?),
        diff_id: tar.digest,
    })
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    bytes
        .chunks(GZIP_BLOCK)
        .try_for_each(|block| encoder.write_all(block))?;
    Ok(encoder.finish()?)
}

/// Goes by the first bytes, since media types are often wrong.
pub fn decompress<'a>(mut layer: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    layer.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = std::io::Cursor::new(magic.clone()).chain(layer);
    let plain: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        _ => Box::new(whole),
    };
    Ok(Box::new(std::io::BufReader::with_capacity(
        128 << 10,
        plain,
    )))
}

/// The regular files of a small layer, by absolute path.
pub fn files(layer: &[u8]) -> Result<BTreeMap<String, Bytes>> {
    /// Above what the limits on configs let a layer hold.
    const LIMIT: u64 = 1 << 30;
    let (mut files, mut total) = (BTreeMap::new(), 0_u64);
    for entry in tar::Archive::new(decompress(layer)?).entries()? {
        let mut entry = entry?;
        if let (Some(path), true) = (
            path_of(&entry.path_bytes()),
            entry.header().entry_type().is_file(),
        ) {
            total = total.saturating_add(entry.size());
            ensure!(
                total <= LIMIT,
                "the layer holds more than 1 GiB, so laminate did not make it"
            );
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            files.insert(path, bytes.into());
        }
    }
    Ok(files)
}

/// A tar entry's name as a clean absolute path, with ostree's `/usr/etc` as `/etc`. `None` for the root
/// and for names that climb.
pub fn path_of(name: &[u8]) -> Option<String> {
    let mut path = String::with_capacity(name.len() + 1);
    for part in printable(name)
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
    {
        if part == ".." {
            return None;
        }
        path.extend(["/", part]);
    }
    if paths::within(&path, "/usr/etc") {
        path.drain(.."/usr".len());
    }
    Some(path).filter(|path| !path.is_empty())
}

/// Text that fits in a line of facts.
pub fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(['\n', '\0'], "\u{fffd}")
}

pub fn owner(header: &Header) -> (u32, u32) {
    let id = |id: std::io::Result<u64>| id.ok().and_then(|id| u32::try_from(id).ok()).unwrap_or(0);
    (id(header.uid()), id(header.gid()))
}

/// An entry's extended attributes.
pub fn attributes(entry: &mut tar::Entry<'_, impl Read>) -> Result<BTreeMap<String, Vec<u8>>> {
    let extensions = entry.pax_extensions()?.into_iter().flatten().flatten();
    let named = extensions.filter_map(|extension| {
        Some((
            extension
                .key()
                .ok()?
                .strip_prefix("SCHILY.xattr.")?
                .to_owned(),
            extension.value_bytes().to_vec(),
        ))
    });
    Ok(named.collect())
}
