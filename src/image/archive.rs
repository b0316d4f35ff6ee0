//! Layers as bytes: writes tars that come out the same every time, and reads anyone's.
//!
//! An image's digest depends on every byte written here, so the output must never change.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};

use anyhow::{Result, ensure};
use bytes::Bytes;
use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

use crate::api::sha256_hex;
use crate::config::paths;
use crate::config::rendered::FILE_MODE;

/// A name that starts with this removes the rest of the name from the layers below.
pub const WHITEOUT: &str = ".wh.";
/// A file of this name hides all that its directory holds in the layers below.
pub const OPAQUE: &str = ".wh..wh..opq";
/// root's user and group.
pub const ROOT: (u32, u32) = (0, 0);
/// The compressor's output depends on the size of the pieces that it is fed.
const GZIP_BLOCK: usize = 64 << 10;
const READ_BUFFER: usize = 128 << 10;

/// What a tar holds, by absolute path.
pub type Members = BTreeMap<String, Member>;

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
        let digest = format!("sha256:{}", sha256_hex(&bytes));

        Self { bytes, digest }
    }
}

impl Member {
    pub fn file(bytes: impl Into<Bytes>) -> Self {
        Self {
            body: Body::File(bytes.into()),
            mode: FILE_MODE,
            owner: ROOT,
        }
    }

    pub fn directory(mode: u32, owner: (u32, u32)) -> Self {
        Self {
            body: Body::Directory,
            mode,
            owner,
        }
    }
}

pub fn tar(members: &Members) -> Result<Vec<u8>> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, member) in members {
        append(&mut builder, path, member)?;
    }

    Ok(builder.into_inner()?)
}

fn append(builder: &mut tar::Builder<Vec<u8>>, path: &str, member: &Member) -> Result<()> {
    let (uid, gid) = member.owner;
    let entry_type = match member.body {
        Body::File(_) | Body::Whiteout => EntryType::Regular,
        Body::Directory => EntryType::Directory,
        Body::Link(_) => EntryType::Symlink,
    };
    let data: &[u8] = match &member.body {
        Body::File(bytes) => bytes,
        _ => &[],
    };

    let mut header = Header::new_gnu();
    header.set_entry_type(entry_type);
    header.set_mode(member.mode);
    header.set_uid(uid.into());
    header.set_gid(gid.into());
    header.set_mtime(0);
    header.set_size(data.len() as u64);
    if let Body::Link(target) = &member.body {
        set_link(builder, &mut header, target)?;
    }

    builder.append_data(&mut header, name_in_tar(path, &member.body), data)?;

    Ok(())
}

fn name_in_tar(path: &str, body: &Body) -> String {
    let absolute = match body {
        Body::File(_) | Body::Link(_) => path.to_owned(),
        Body::Directory => format!("{path}/"),
        Body::Whiteout => {
            let (directory, name) = paths::split(path);
            format!("{directory}/{WHITEOUT}{name}")
        }
    };

    absolute.trim_start_matches('/').to_owned()
}

/// Keeps the target byte for byte; the tar crate's own way tidies it.
fn set_link(builder: &mut tar::Builder<Vec<u8>>, header: &mut Header, target: &str) -> Result<()> {
    let fits_in_header = header.set_link_name_literal(target).is_ok();
    if !fits_in_header {
        builder.append_pax_extensions([("linkpath", target.as_bytes())])?;
        header.set_link_name_literal("long")?;
    }

    Ok(())
}

pub fn pack(members: &Members) -> Result<Packed> {
    let tar = Blob::new(tar(members)?);
    let gzip = Blob::new(gzip(&tar.bytes)?);

    Ok(Packed {
        gzip,
        diff_id: tar.digest,
    })
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    for block in bytes.chunks(GZIP_BLOCK) {
        encoder.write_all(block)?;
    }

    Ok(encoder.finish()?)
}

/// Goes by the first bytes, since media types are often wrong.
pub fn decompress<'a>(mut layer: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    layer.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = Cursor::new(magic.clone()).chain(layer);

    let plain: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(whole)),
        // A zstd frame, or a skippable frame before one.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        _ => Box::new(whole),
    };

    Ok(Box::new(BufReader::with_capacity(READ_BUFFER, plain)))
}

/// The regular files of a small layer, by absolute path.
pub fn files(layer: &[u8]) -> Result<BTreeMap<String, Bytes>> {
    /// Above what the limits on configs let a layer hold.
    const LIMIT: u64 = 1 << 30;

    let mut files = BTreeMap::new();
    let mut total: u64 = 0;

    for entry in tar::Archive::new(decompress(layer)?).entries()? {
        let mut entry = entry?;
        if !entry.header().entry_type().is_file() {
            continue;
        }
        let Some(path) = path_of(&entry.path_bytes()) else {
            continue;
        };

        total = total.saturating_add(entry.size());
        ensure!(
            total <= LIMIT,
            "the layer holds more than 1 GiB, so laminate did not make it"
        );

        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes)?;
        files.insert(path, bytes.into());
    }

    Ok(files)
}

/// A tar entry's name as a clean absolute path, with ostree's `/usr/etc` as `/etc`. `None` for the
/// root and for a name that holds `..`.
pub fn path_of(name: &[u8]) -> Option<String> {
    let mut path = String::with_capacity(name.len() + 1);
    for part in paths::names(&printable(name)) {
        if part == ".." {
            return None;
        }
        path.extend(["/", part]);
    }

    if paths::within(&path, "/usr/etc") {
        path.drain(.."/usr".len());
    }

    if path.is_empty() { None } else { Some(path) }
}

/// Text that fits in a line of facts.
pub fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(['\n', '\0'], "\u{fffd}")
}

/// An ID that is unreadable or too large counts as root's.
pub fn owner(header: &Header) -> (u32, u32) {
    let id = |field: io::Result<u64>| u32::try_from(field.unwrap_or(0)).unwrap_or(0);

    (id(header.uid()), id(header.gid()))
}

/// An entry's extended attributes.
pub fn attributes(entry: &mut tar::Entry<'_, impl Read>) -> Result<BTreeMap<String, Vec<u8>>> {
    let Some(extensions) = entry.pax_extensions()? else {
        return Ok(BTreeMap::new());
    };

    let mut attributes = BTreeMap::new();
    for extension in extensions.filter_map(Result::ok) {
        if let Ok(key) = extension.key()
            && let Some(name) = key.strip_prefix("SCHILY.xattr.")
        {
            attributes.insert(name.to_owned(), extension.value_bytes().to_vec());
        }
    }

    Ok(attributes)
}
