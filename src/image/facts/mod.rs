//! What is known of a file tree without having it: every path, and the bytes of the few files
//! that matter. `scan` gathers the facts of a layer, and `layer` fits a config to an image's.
//!
//! The stored form is searched in place, so that opening the facts of a large base costs one read:
//!
//! ```text
//! header    the version, the tree's hash, and the lengths of the three parts
//! table     a line for each path, in order, with NULs between the fields:
//!           path, shape, mode, uid, gid, detail, attributes, and START+LENGTH in the contents
//!           (an empty line)
//! contents  the kept files, end to end
//! listings  what the package databases hold, as `packages::listing` writes it
//! ```

mod fact;
mod tree;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use sha2::{Digest, Sha256};

pub use self::fact::{Fact, Shape};
use self::tree::Tree;
use crate::config::paths;

/// Part of every cache key, so that facts of another format are never opened.
pub const VERSION: u32 = 3;

/// What differs between two builds of the same thing. `docs/builds.md` lists these.
const VOLATILE: [&str; 14] = [
    "/dev",
    "/proc",
    "/run",
    "/sys",
    "/sysroot",
    "/tmp",
    "/usr/lib/sysimage",
    "/usr/share/rpm",
    "/var/cache",
    "/var/lib/dnf",
    "/var/lib/rhsm",
    "/var/lib/rpm",
    "/var/log",
    "/var/tmp",
];

#[derive(Clone, Debug)]
pub struct Facts {
    /// A hash of all but times and volatile paths.
    pub tree: String,
    table: Bytes,
    contents: Bytes,
    listings: Bytes,
}

impl Facts {
    pub fn encode(entries: &BTreeMap<String, Fact>, listings: &[u8]) -> Bytes {
        let mut table = String::new();
        let mut contents = Vec::new();
        let mut tree_hash = Sha256::new();

        for (path, fact) in entries {
            let fields = encode_fields(path, fact);
            if !paths::within_any(path, &VOLATILE) {
                tree_hash.update(&fields);
            }

            table.push_str(&fields);
            if let Some(content) = &fact.content {
                table.push_str(&format!("{}+{}", contents.len(), content.len()));
                contents.extend_from_slice(content);
            }
            table.push('\n');
        }

        let tree = hex::encode(tree_hash.finalize());
        let header = format!(
            "{VERSION} {tree} {} {} {}\n",
            table.len(),
            contents.len(),
            listings.len()
        );
        table.insert_str(0, &header);

        let mut stored = table.into_bytes();
        stored.push(b'\n');
        stored.append(&mut contents);
        stored.extend_from_slice(listings);

        stored.into()
    }

    pub fn open(mut bytes: Bytes) -> Result<Self> {
        let header_end = bytes
            .iter()
            .position(is_line_end)
            .context("the facts have no header")?;
        let header = String::from_utf8(bytes.split_to(header_end + 1).to_vec())?;

        let words: Vec<&str> = header.split_ascii_whitespace().collect();
        let [
            version,
            tree,
            table_length,
            contents_length,
            listings_length,
        ] = words[..]
        else {
            bail!("the facts' header is malformed");
        };
        let table_length: usize = table_length.parse()?;
        let contents_length: usize = contents_length.parse()?;
        let listings_length: usize = listings_length.parse()?;

        ensure!(
            version == VERSION.to_string(),
            "the facts have format {version}"
        );

        let lengths = [table_length, 1, contents_length, listings_length];
        ensure!(
            lengths.into_iter().try_fold(0, usize::checked_add) == Some(bytes.len()),
            "the facts are cut short"
        );

        let table = bytes.split_to(table_length);
        let listings = bytes.split_off(1 + contents_length);
        // What is left starts with the empty line.
        let contents = bytes.slice(1..);

        Ok(Self {
            tree: tree.to_owned(),
            table,
            contents,
            listings,
        })
    }

    /// The tree that these layers make, lowest first.
    pub fn flatten(layers: &[Self]) -> Bytes {
        let mut tree = Tree::default();
        let mut listings = Vec::new();

        for layer in layers {
            listings.extend_from_slice(&layer.listings);

            // Whiteouts act on lower layers only, wherever in their own they stand.
            for (path, fact) in layer.starting_at("") {
                if fact.is_removal() {
                    tree.remove(path, fact.shape);
                }
            }
            for (path, fact) in layer.starting_at("") {
                if !fact.is_removal() {
                    tree.add(path, fact);
                }
            }
        }

        Self::encode(&tree.entries, &listings)
    }

    pub(super) fn listings(&self) -> &[u8] {
        &self.listings
    }

    pub fn get(&self, path: &str) -> Option<Fact> {
        let (found, fact) = self.starting_at(path).next()?;

        if found == path { Some(fact) } else { None }
    }

    /// The target, if `path` is a symbolic link.
    pub fn link_at(&self, path: &str) -> Option<String> {
        match self.get(path) {
            Some(fact) if fact.shape == Shape::Link => Some(fact.detail),
            _ => None,
        }
    }

    /// Everything beneath a directory, in order.
    pub fn beneath(&self, directory: &str) -> impl Iterator<Item = (&str, Fact)> {
        let prefix = format!("{directory}/");

        self.starting_at(&prefix)
            .take_while(move |(path, _)| path.starts_with(&prefix))
    }

    /// Every path that does not sort before this one, in order.
    fn starting_at<'a>(&'a self, path: &str) -> impl Iterator<Item = (&'a str, Fact)> + use<'a> {
        let start = self.search(path);
        let rest = self.table.get(start..).unwrap_or_default();

        rest.split(is_line_end)
            .filter_map(|line| self.parse_line(line))
    }

    /// A binary search for the offset of the first line that does not sort before `path`.
    fn search(&self, path: &str) -> usize {
        let table = &self.table[..];
        let mut low = 0;
        let mut high = table.len();

        while low < high {
            let middle = low.midpoint(high);
            let previous_end = table[..middle].iter().rposition(is_line_end);
            let line_start = previous_end.map_or(0, |end| end + 1);
            let line = up_to(b'\n', &table[line_start..]);

            if up_to(b'\0', line) < path.as_bytes() {
                low = line_start + line.len() + 1;
            } else {
                high = line_start;
            }
        }

        low
    }

    fn parse_line<'a>(&self, line: &'a [u8]) -> Option<(&'a str, Fact)> {
        let mut fields = std::str::from_utf8(line).ok()?.split('\0');

        let path = fields.next()?;
        let shape = Shape::from_letter(fields.next()?)?;
        let mode = fields.next()?.parse().ok()?;
        let uid = fields.next()?.parse().ok()?;
        let gid = fields.next()?.parse().ok()?;
        let detail = fields.next()?.to_owned();
        let attributes = fields.next()?.to_owned();
        let content = self.content_at(fields.next()?);

        let fact = Fact {
            shape,
            mode,
            owner: (uid, gid),
            detail,
            attributes,
            content,
        };

        Some((path, fact))
    }

    /// `extent` is `START+LENGTH`, or empty if the file's bytes were not kept.
    fn content_at(&self, extent: &str) -> Option<Bytes> {
        let (start, length) = extent.split_once('+')?;
        let start: usize = start.parse().ok()?;
        let length: usize = length.parse().ok()?;
        let content = self.contents.get(start..)?.get(..length)?;

        Some(self.contents.slice_ref(content))
    }
}

/// A line of the table, up to its last field. The tree's hash is made of these.
fn encode_fields(path: &str, fact: &Fact) -> String {
    let Fact {
        mode,
        detail,
        attributes,
        ..
    } = fact;
    let letter = fact.shape.letter();
    let (uid, gid) = fact.owner;

    format!("{path}\0{letter}\0{mode}\0{uid}\0{gid}\0{detail}\0{attributes}\0")
}

fn is_line_end(byte: &u8) -> bool {
    *byte == b'\n'
}

/// What stands before the first `separator`, or all if there is none.
fn up_to(separator: u8, bytes: &[u8]) -> &[u8] {
    bytes
        .split(|byte| *byte == separator)
        .next()
        .unwrap_or_default()
}
