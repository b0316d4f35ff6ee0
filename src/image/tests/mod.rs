//! Tests of layers as a whole, and the helpers with which other modules' tests make images.

mod accounts;
mod first_boot;
mod layers;
mod limits;
mod own;
mod scanning;
mod units;

use std::collections::BTreeMap;
use std::io::Cursor;
use std::process::Command;

use anyhow::Result;

pub use super::archive::Members;
use super::archive::{self, Body, Member, ROOT};
use super::facts::Facts;
use super::layer::{self, Made, Reader};
use super::record::LINK_MODE;
use super::scan;
use crate::config::Input;
use crate::config::tests::render;

/// `"-> target"` is a link, `"/"` a directory of mode 0750, `"-"` a whiteout, and all else a file.
pub fn tree(entries: &[(&str, &str)]) -> Members {
    entries
        .iter()
        .map(|(path, text)| (path.to_string(), member(text)))
        .collect()
}

fn member(text: &str) -> Member {
    if let Some(target) = text.strip_prefix("-> ") {
        return Member {
            body: Body::Link(target.into()),
            mode: LINK_MODE,
            owner: ROOT,
        };
    }

    match text {
        "/" => Member::directory(0o750, (0, 7)),
        "-" => Member {
            body: Body::Whiteout,
            mode: 0,
            owner: ROOT,
        },
        _ => Member::file(text.to_owned()),
    }
}

/// The facts of an image of these layers, lowest first.
pub fn facts(layers: &[&Members]) -> Facts {
    let scan = |members: &&Members| scanned(&archive::tar(members).unwrap());
    let layers: Vec<Facts> = layers.iter().map(scan).collect();

    Facts::open(Facts::flatten(&layers)).unwrap()
}

/// A small base, shaped like CoreOS.
pub fn base() -> Members {
    tree(&[
        ("/etc/chrony.conf", "pool a\n"),
        (
            "/etc/containers/registries.conf",
            "unqualified-search-registries = [\"a\"]\n",
        ),
        ("/etc/group", "root:x:0:\ncore:x:1001:\n"),
        (
            "/etc/passwd",
            "root:x:0:0::/root:\ncore:x:1000:1001::/home/core:\n",
        ),
        ("/etc/private", "/"),
        (
            "/etc/systemd/system/multi-user.target.wants/old.service",
            "-> /usr/lib/systemd/system/old.service",
        ),
        ("/home", "-> var/home"),
        ("/usr/bin/tool", "binary"),
        (
            "/usr/lib/systemd/system/old.service",
            "[Install]\nWantedBy=multi-user.target\n",
        ),
        ("/usr/local", "-> ../var/usrlocal"),
    ])
}

/// The layer that these configs make on [`base`].
pub fn made(inputs: &[Input]) -> Result<Made> {
    made_on(&base_with(&[]), inputs)
}

fn made_on(base: &Facts, inputs: &[Input]) -> Result<Made> {
    let rendered = render(inputs)?.rendered;
    let reader = Reader::Node { built_on: None };

    layer::make(reader, &rendered, base, &BTreeMap::new())
}

/// The facts of [`base`] with more entries, written as for [`tree`].
fn base_with(more: &[(&str, &str)]) -> Facts {
    facts(&[&base(), &tree(more)])
}

pub fn scanned(layer: &[u8]) -> Facts {
    let tar = archive::decompress(layer).unwrap();
    let stored = scan::layer(tar, Cursor::new(Vec::new()), &std::env::temp_dir()).unwrap();

    Facts::open(stored).unwrap()
}

/// The facts of the finished image.
fn flattened(base: &Facts, made: &Made) -> Facts {
    let layers = [base.clone(), scanned(&made.packed.gzip.bytes)];

    Facts::open(Facts::flatten(&layers)).unwrap()
}

/// Runs one of systemd's programs, which must succeed.
#[track_caller]
fn run(command: &mut Command) {
    let output = command
        .output()
        .expect("systemd is not installed; run hack/tools.sh");

    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
