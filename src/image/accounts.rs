//! The users and groups that a node will have, for owners that a config gives by name and for the
//! homes that SSH keys go into.

use anyhow::{Context, Result};

use super::sysusers::{self, row};
use super::view::View;
use crate::config::paths;
use crate::config::rendered::Owner;

/// CoreOS makes `core` at first boot, so its images do not list that account.
const CORE_PASSWD: &str = "core:x:1000:1000::/var/home/core:";
const CORE_GROUP: &str = "core:x:1000:";

/// The columns of `/etc/passwd`. `/etc/group` has its ID in the same one.
const ID_COLUMN: usize = 2;
const GROUP_COLUMN: usize = 3;
const HOME_COLUMN: usize = 5;

/// Lines in the form of `/etc/passwd` and `/etc/group`. The first with a name counts.
pub struct Accounts {
    passwd: String,
    group: String,
}

pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

impl Accounts {
    pub fn of(view: &View<'_>) -> Self {
        let text = |path: &str| view.text(path).unwrap_or_default();
        let mut passwd = vec![text("/etc/passwd"), text("/usr/lib/passwd")];
        let mut group = vec![text("/etc/group"), text("/usr/lib/group")];

        let is_coreos = text("/usr/lib/os-release")
            .to_lowercase()
            .contains("coreos");
        if is_coreos {
            passwd.push(CORE_PASSWD.to_owned());
            group.push(CORE_GROUP.to_owned());
        }

        let declared = sysusers::declared(view);
        passwd.push(declared.passwd);
        group.push(declared.group);

        Self {
            passwd: passwd.join("\n"),
            group: group.join("\n"),
        }
    }

    /// Whether a file at this path can declare accounts.
    pub fn are_read_from(path: &str) -> bool {
        matches!(path, "/etc/passwd" | "/etc/group")
            || sysusers::DIRECTORIES.contains(&paths::parent(path))
    }

    pub fn uid(&self, owner: &Owner) -> Result<u32> {
        id(&self.passwd, owner, "user")
    }

    pub fn gid(&self, owner: &Owner) -> Result<u32> {
        id(&self.group, owner, "group")
    }

    /// `None` unless the user has fixed IDs and a home.
    pub fn account(&self, name: &str) -> Option<Account> {
        let row = row(&self.passwd, name)?;

        Some(Account {
            uid: number(&row, ID_COLUMN)?,
            gid: number(&row, GROUP_COLUMN)?,
            home: paths::clean(row.get(HOME_COLUMN)?).ok()?,
        })
    }
}

/// `field` is `user` or `group`.
fn id(table: &str, owner: &Owner, field: &str) -> Result<u32> {
    let name = match owner {
        Owner::Id(id) => return Ok(*id),
        Owner::Name(name) => name,
    };
    let id = row(table, name).and_then(|row| number(&row, ID_COLUMN));

    id.with_context(|| {
        format!(
            "{field}.name: the base has no {field} {name:?}; \
             give {field}.id, or declare it with a fixed ID in /etc/sysusers.d"
        )
    })
}

fn number(row: &[&str], column: usize) -> Option<u32> {
    row.get(column)?.parse().ok()
}
