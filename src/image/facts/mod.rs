//! What is known of a file tree without having it: every path, and the bytes of the few that matter.
//!
//! The stored form is searched in place, so that opening the facts of a large base costs one read:
//! a header line, a line for each path in order, an empty line, and then the kept contents.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::config::paths;

/// Part of every cache key, so that facts of another format are never opened.
pub const VERSION: u32 = 2;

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    File,
    Directory,
    Link,
    Other,
    /// The last three occur only in the facts of a single layer.
    HardLink,
    Whiteout,
    Opaque,
}

const SHAPES: [(Shape, &str); 7] = [
    (Shape::File, "f"),
    (Shape::Directory, "d"),
    (Shape::Link, "l"),
    (Shape::Other, "o"),
    (Shape::HardLink, "h"),
    (Shape::Whiteout, "w"),
    (Shape::Opaque, "q"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fact {
    pub shape: Shape,
    pub mode: u32,
    pub owner: (u32, u32),
    /// A file's SHA-256, or a link's target.
    pub detail: String,
    /// A hash of the extended attributes, if there are any.
    pub attributes: String,
    pub content: Option<Bytes>,
}

impl Facts {
    pub fn encode(entries: &BTreeMap<String, Fact>) -> Bytes {
        let (mut table, mut contents, mut tree) = (String::new(), Vec::new(), Sha256::new());
        for (path, fact) in entries {
            let letter = SHAPES
                .iter()
                .find(|(shape, _)| *shape == fact.shape)
                .map_or("o", |(_, letter)| letter);
            let Fact {
                mode,
                owner: (uid, gid),
                detail,
                attributes,
                ..
            } = fact;
            let line = format!("{path}\0{letter}\0{mode}\0{uid}\0{gid}\0{detail}\0{attributes}\0");
            if !VOLATILE
                .iter()
                .any(|volatile| paths::within(path, volatile))
            {
                tree.update(&line);
            }
            table.push_str(&line);
            if let Some(content) = &fact.content {
                table.push_str(&format!("{}+{}", contents.len(), content.len()));
                contents.extend_from_slice(content);
            }
            table.push('\n');
        }
        let header = format!(
            "{VERSION} {} {} {}\n",
            hex::encode(tree.finalize()),
            table.len(),
            contents.len()
        );
        table.insert_str(0, &header);
        let mut whole = table.into_bytes();
        whole.push(b'\n');
        whole.append(&mut contents);
        whole.into()
    }

    pub fn open(mut bytes: Bytes) -> Result<Self> {
        let end = bytes
            .iter()
            .position(|byte| *byte == b'\n')
            .context("the facts have no header")?;
        let header = String::from_utf8(bytes.split_to(end + 1).to_vec())?;
        let words: Vec<&str> = header.split_ascii_whitespace().collect();
        let [version, tree, table, contents] = words[..] else {
            anyhow::bail!("the facts' header is malformed")
        };
        let (table, contents): (usize, usize) = (table.parse()?, contents.parse()?);
        ensure!(
            version == VERSION.to_string(),
            "the facts have format {version}"
        );
        ensure!(
            bytes.len().checked_sub(table) == contents.checked_add(1),
            "the facts are cut short"
        );
        Ok(Self {
            tree: tree.to_owned(),
            table: bytes.split_to(table),
            contents: bytes.slice(1..),
        })
    }

    /// The tree that these layers make, lowest first.
    pub fn flatten(layers: &[Self]) -> Bytes {
        let mut tree: BTreeMap<String, Fact> = BTreeMap::new();
        for layer in layers {
            // Whiteouts act on lower layers only, wherever in their own they stand.
            for (path, fact) in layer.starting_at("").filter(|(_, fact)| fact.is_removal()) {
                let path = resolve_in(&tree, path);
                match fact.shape {
                    Shape::Opaque => remove_beneath(&mut tree, paths::split(&path).0),
                    _ => {
                        remove_beneath(&mut tree, &path);
                        tree.remove(&path);
                    }
                }
            }
            for (path, fact) in layer.starting_at("").filter(|(_, fact)| !fact.is_removal()) {
                place(&mut tree, path, fact);
            }
        }
        Self::encode(&tree)
    }

    pub fn get(&self, path: &str) -> Option<Fact> {
        self.starting_at(path)
            .next()
            .filter(|(found, _)| *found == path)
            .map(|(_, fact)| fact)
    }

    /// Everything beneath a directory, in order.
    pub fn beneath(&self, directory: &str) -> impl Iterator<Item = (&str, Fact)> {
        let prefix = format!("{directory}/");
        self.starting_at(&prefix)
            .take_while(move |(path, _)| path.starts_with(&prefix))
    }

    fn starting_at<'a>(&'a self, path: &str) -> impl Iterator<Item = (&'a str, Fact)> + use<'a> {
        let table = &self.table[..];
        let (mut low, mut high) = (0, table.len());
        while low < high {
            let middle = low.midpoint(high);
            let start = table[..middle]
                .iter()
                .rposition(|byte| *byte == b'\n')
                .map_or(0, |end| end + 1);
            let line = table[start..]
                .split(|byte| *byte == b'\n')
                .next()
                .unwrap_or_default();
            if line.split(|byte| *byte == 0).next().unwrap_or_default() < path.as_bytes() {
                low = start + line.len() + 1;
            } else {
                high = start;
            }
        }
        table
            .get(low..)
            .unwrap_or_default()
            .split(|byte| *byte == b'\n')
            .filter_map(|line| self.parse(line))
    }

    fn parse<'a>(&self, line: &'a [u8]) -> Option<(&'a str, Fact)> {
        let mut fields = std::str::from_utf8(line).ok()?.split('\0');
        let (path, letter) = (fields.next()?, fields.next()?);
        let shape = SHAPES.iter().find(|(_, known)| *known == letter)?.0;
        let mut number = || fields.next()?.parse().ok();
        let (mode, owner) = (number()?, (number()?, number()?));
        let (detail, attributes) = (fields.next()?.to_owned(), fields.next()?.to_owned());
        let content = fields.next()?.split_once('+').and_then(|(start, length)| {
            let (start, length): (usize, usize) = (start.parse().ok()?, length.parse().ok()?);
            Some(
                self.contents
                    .slice_ref(self.contents.get(start..)?.get(..length)?),
            )
        });
        Some((
            path,
            Fact {
                shape,
                mode,
                owner,
                detail,
                attributes,
                content,
            },
        ))
    }
}

impl Fact {
    pub fn new(shape: Shape, mode: u32) -> Self {
        Self {
            shape,
            mode,
            owner: (0, 0),
            detail: String::new(),
            attributes: String::new(),
            content: None,
        }
    }

    fn is_removal(&self) -> bool {
        matches!(self.shape, Shape::Whiteout | Shape::Opaque)
    }
}

fn place(tree: &mut BTreeMap<String, Fact>, path: &str, mut fact: Fact) {
    let path = resolve_in(tree, path);
    if fact.shape == Shape::HardLink {
        fact = tree.get(&fact.detail).cloned().unwrap_or(Fact {
            shape: Shape::File,
            ..fact
        });
    }
    if fact.shape != Shape::Directory
        && tree
            .get(&path)
            .is_some_and(|old| old.shape == Shape::Directory)
    {
        remove_beneath(tree, &path);
    }
    for ancestor in paths::ancestors(&path) {
        if tree.contains_key(ancestor) {
            break;
        }
        tree.insert(ancestor.to_owned(), Fact::new(Shape::Directory, 0o755));
    }
    tree.insert(path, fact);
}

fn resolve_in(tree: &BTreeMap<String, Fact>, path: &str) -> String {
    if tree
        .get(paths::split(path).0)
        .is_some_and(|parent| parent.shape == Shape::Directory)
    {
        return path.to_owned();
    }
    let link_at = |path: &str| {
        tree.get(path)
            .filter(|fact| fact.shape == Shape::Link)
            .map(|fact| &fact.detail)
    };
    paths::resolve(path, false, link_at).unwrap_or_else(|_| path.to_owned())
}

fn remove_beneath(tree: &mut BTreeMap<String, Fact>, directory: &str) {
    // `0` is the character after `/`.
    tree.extract_if(format!("{directory}/")..format!("{directory}0"), |_, _| {
        true
    })
    .for_each(drop);
}
