//! A stand-in for the base, for a comparison that has none.
//!
//! It is laid out as CoreOS is, and has just the units, accounts and files that the configs refer
//! to. Each unit is in the state that makes a config's switch count as a change.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Cursor;

use anyhow::Result;
use bytes::Bytes;

use crate::api::sha256_hex;
use crate::config::paths::{self, UNIT_DIRECTORY};
use crate::config::rendered::{Kind, Owner, Rendered};
use crate::image::archive::{self, Body, Member, Members, ROOT};
use crate::image::facts::Facts;
use crate::image::layer::{self, Reader};
use crate::image::record::LINK_MODE;
use crate::image::scan;
use crate::plan::diff::{Diff, Snapshot};

const LINKS: [(&str, &str); 6] = [
    ("/home", "/var/home"),
    ("/mnt", "/var/mnt"),
    ("/opt", "/var/opt"),
    ("/root", "/var/roothome"),
    ("/srv", "/var/srv"),
    ("/usr/local", "/var/usrlocal"),
];
const UNIT_FILE: &str = "[Install]\nWantedBy=multi-user.target\n";
/// Accounts get IDs from here on, far above any real one.
const FIRST_ID: usize = 4_000_000_000;

pub struct AssumedBase {
    facts: Facts,
    /// The names of its accounts, by their made-up IDs.
    accounts: BTreeMap<String, String>,
}

impl AssumedBase {
    /// A base that suits both configs, and the image that each makes over it.
    pub fn beneath(configs: [&Rendered; 2]) -> Result<(Self, [Snapshot; 2])> {
        let base = Self::new(configs)?;
        let images = [base.snapshot(configs[0])?, base.snapshot(configs[1])?];

        Ok((base, images))
    }

    fn new(configs: [&Rendered; 2]) -> Result<Self> {
        let mut members = Members::new();
        for (path, target) in LINKS {
            members.insert(path.to_owned(), link(target));
        }
        for config in configs {
            add_units(&mut members, config);
            add_hard_link_targets(&mut members, config);
        }

        let names: BTreeSet<&String> = configs.into_iter().flat_map(account_names).collect();
        let ids = (FIRST_ID..).map(|id| id.to_string());
        let accounts = ids.zip(names.into_iter().cloned()).collect();
        add_accounts(&mut members, &accounts);

        let tar = archive::tar(&members)?;
        let scanned = scan::layer(&tar[..], Cursor::new(Vec::new()), &std::env::temp_dir())?;
        let facts = Facts::open(Facts::flatten(&[Facts::open(scanned)?]))?;

        Ok(Self { facts, accounts })
    }

    /// The layer's warnings are dropped, since they would be about this base.
    fn snapshot(&self, rendered: &Rendered) -> Result<Snapshot> {
        let empty_file = BTreeMap::from([(sha256_hex(b""), Bytes::new())]);
        let reader = Reader::Node { built_on: None };
        let made = layer::make(reader, rendered, &self.facts, &empty_file)?;

        Ok(Snapshot {
            layer: Some(made.layer),
            lower: Some(self.facts.clone()),
        })
    }

    /// Puts names in the place of the IDs that were made up.
    pub fn name_owners(&self, diff: &mut Diff) {
        let named = |id: &str| {
            self.accounts
                .get(id)
                .cloned()
                .unwrap_or_else(|| id.to_owned())
        };

        for change in diff.files.iter_mut().filter_map(|file| file.owner.as_mut()) {
            for owner in [&mut change.from, &mut change.to].into_iter().flatten() {
                *owner = owner.split(':').map(named).collect::<Vec<_>>().join(":");
            }
        }
    }
}

fn add_units(members: &mut Members, config: &Rendered) {
    for (unit, is_enabled) in &config.enabled {
        let path = format!("/usr/lib/systemd/system/{unit}");
        if !is_enabled {
            let wanted = format!("{UNIT_DIRECTORY}/multi-user.target.wants/{unit}");
            members.insert(wanted, link(&path));
        }

        members.insert(path, Member::file(UNIT_FILE));
    }
}

fn add_hard_link_targets(members: &mut Members, config: &Rendered) {
    for (path, entry) in &config.entries {
        if let Kind::HardLink(target) = &entry.kind
            && let Ok(target) = paths::resolve(&paths::absolute_target(path, target), true, link_at)
            && !config.entries.contains_key(&target)
        {
            members.entry(target).or_insert(Member::file(""));
        }
    }
}

/// Of users and groups alike, apart from root.
fn account_names(config: &Rendered) -> Vec<&String> {
    let mut names: Vec<&String> = config.users.keys().collect();

    for entry in config.entries.values() {
        for owner in [&entry.user, &entry.group] {
            if let Some(Owner::Name(name)) = owner {
                names.push(name);
            }
        }
    }

    names.retain(|name| *name != "root");
    names
}

fn add_accounts(members: &mut Members, accounts: &BTreeMap<String, String>) {
    let mut passwd = "root:x:0:0::/root:\n".to_owned();
    let mut group = "root:x:0:\n".to_owned();

    for (id, name) in accounts {
        passwd += &format!("{name}:x:{id}:{id}::/var/home/{name}:\n");
        group += &format!("{name}:x:{id}:\n");
    }

    members.insert("/usr/lib/passwd".to_owned(), Member::file(passwd));
    members.insert("/usr/lib/group".to_owned(), Member::file(group));
}

fn link_at(path: &str) -> Option<&'static str> {
    let (_, target) = LINKS.into_iter().find(|(link, _)| *link == path)?;

    Some(target)
}

fn link(target: &str) -> Member {
    Member {
        body: Body::Link(target.into()),
        mode: LINK_MODE,
        owner: ROOT,
    }
}
