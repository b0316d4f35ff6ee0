//! Users and groups by name, and the files that hold their SSH keys.

use anyhow::{Context, Result};

use super::record::{Entry, Kind};
use super::sshd::KEYS_FILE;
use super::sysusers::{self, row};
use super::view::View;
use crate::config::paths;
use crate::config::rendered::{Owner, User};

/// CoreOS makes `core` at first boot, so its images do not list that account.
const CORE_PASSWD: &str = "core:x:1000:1000::/var/home/core:";
const CORE_GROUP: &str = "core:x:1000:";

pub struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    pub fn of(view: &View<'_>) -> Self {
        let is_coreos = view
            .text("/usr/lib/os-release")
            .is_some_and(|text| text.to_lowercase().contains("coreos"));
        let table = |name: &str, core: &str, declared: &str| {
            let files = ["/etc", "/usr/lib"].map(|directory| {
                view.text(&format!("{directory}/{name}"))
                    .unwrap_or_default()
            });
            format!(
                "{}\n{}\n{declared}",
                files.join("\n"),
                if is_coreos { core } else { "" }
            )
        };
        let declared = sysusers::declared(view);

        Self {
            passwd: table("passwd", CORE_PASSWD, &declared.passwd),
            group: table("group", CORE_GROUP, &declared.group),
        }
    }

    /// Whether a file at this path can declare accounts.
    pub fn are_read_from(path: &str) -> bool {
        matches!(path, "/etc/passwd" | "/etc/group")
            || sysusers::DIRECTORIES.contains(&paths::split(path).0)
    }

    pub fn uid(&self, owner: &Owner) -> Result<u32> {
        id(&self.passwd, owner, "user")
    }

    pub fn gid(&self, owner: &Owner) -> Result<u32> {
        id(&self.group, owner, "group")
    }

    /// Places the user's keys where Ignition and the MCO put them. Says whether the user exists.
    pub fn place_keys(&self, view: &mut View<'_>, name: &str, user: &User) -> Result<bool> {
        let account = row(&self.passwd, name).and_then(|row| {
            Some((
                (row.get(2)?.parse().ok()?, row.get(3)?.parse().ok()?),
                paths::clean(row.get(5)?).ok()?,
            ))
        });
        let Some((owner, home)) = account else {
            return Ok(false);
        };
        if user.ssh_keys.is_empty() {
            return Ok(true);
        }
        let entry = |kind: Kind, mode: u32| Entry {
            ssh_keys: true,
            ..Entry::new(kind, mode, owner)
        };
        for directory in [
            home.clone(),
            format!("{home}/.ssh"),
            format!("{home}/.ssh/authorized_keys.d"),
        ] {
            let directory = view.resolve(&directory, true)?;
            if view.shape_at(&directory).is_none() {
                view.put(directory, entry(Kind::Parent, 0o700))?;
            }
        }
        let keys = view.file(
            user.ssh_keys
                .iter()
                .map(|key| format!("{key}\n"))
                .collect::<String>()
                .into(),
        );
        view.put(
            view.resolve(&format!("{home}/{KEYS_FILE}"), false)?,
            entry(keys, 0o600),
        )?;
        Ok(true)
    }
}

fn id(table: &str, owner: &Owner, what: &str) -> Result<u32> {
    match owner {
        Owner::Id(id) => Ok(*id),
        Owner::Name(name) => row(table, name).and_then(|row| row.get(2)?.parse().ok()).with_context(|| {
            format!("{what}.name: the base has no {what} {name:?}; give {what}.id, or declare it with a fixed ID in /etc/sysusers.d")
        }),
    }
}
