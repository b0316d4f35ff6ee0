//! What a tree has in the places that the cases touch.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use laminate_e2e::objects::{items, text};
use serde_json::Value;

pub const PLACES: [&str; 7] = [
    "/etc/site",
    "/etc/systemd/system",
    "/usr/share/site",
    "/var/home",
    "/var/lib/site",
    "/var/opt",
    "/var/usrlocal",
];

/// By path.
#[derive(Default)]
pub struct Listing(BTreeMap<String, Item>);

#[derive(Clone, Debug, PartialEq)]
struct Item {
    /// A file's text, or a link's target. `None` for a directory.
    contents: Option<String>,
    /// In octal, with the type.
    mode: String,
    owner: (u32, u32),
}

impl Listing {
    pub fn of(root: &Path) -> Result<Self> {
        let mut listing = Self::default();
        for place in PLACES {
            listing.add(root, place)?;
        }

        Ok(listing)
    }

    pub fn differences_from(&self, expected: &Self) -> Vec<String> {
        let paths: BTreeSet<&String> = self.0.keys().chain(expected.0.keys()).collect();

        let mut differences = Vec::new();
        for path in paths {
            let (found, wanted) = (self.0.get(path), expected.0.get(path));
            if found != wanted {
                differences.push(format!("{path} is {found:?}, and should be {wanted:?}"));
            }
        }
        differences
    }

    /// Ignition makes every implied directory root's. Beneath a home, or beneath a directory that
    /// the config gives to a user, laminate does not.
    pub fn give_new_directories_to_their_users(&mut self, before: &Self, config: &Value) {
        let declared: Vec<String> = items(&config["storage"]["directories"])
            .iter()
            .map(|directory| text(&directory["path"]).replace("/opt", "/var/opt"))
            .collect();

        let mut users_own = vec!["/var/home/core".to_owned()];
        users_own.extend(
            declared
                .iter()
                .filter(|path| path.starts_with("/var"))
                .cloned(),
        );

        for path in Vec::from_iter(self.0.keys().cloned()) {
            let is_implied = self.0[&path].contents.is_none() && !declared.contains(&path);
            let above = users_own
                .iter()
                .find(|own| path.starts_with(&format!("{own}/")));

            if let Some(above) = above
                && is_implied
                && !before.0.contains_key(&path)
                && self.0[above].owner.0 != 0
            {
                let owner = self.0[above].owner;
                self.0.get_mut(&path).unwrap().owner = owner;
            }
        }
    }

    fn add(&mut self, root: &Path, path: &str) -> Result<()> {
        let real = root.join(&path[1..]);
        let Ok(metadata) = real.symlink_metadata() else {
            return Ok(());
        };

        let mut contents = None;
        if metadata.is_symlink() {
            contents = Some(fs::read_link(&real)?.display().to_string());
        } else if metadata.is_file() {
            contents = Some(fs::read_to_string(&real)?);
        } else {
            for entry in fs::read_dir(&real)? {
                self.add(root, &format!("{path}/{}", entry?.file_name().display()))?;
            }
        }

        let item = Item {
            contents,
            mode: format!("{:o}", metadata.mode()),
            owner: (metadata.uid(), metadata.gid()),
        };
        self.0.insert(path.to_owned(), item);
        Ok(())
    }
}
