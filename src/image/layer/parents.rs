//! The directories that a config implies beneath one that a user owns, in `/var`.
//!
//! They are that user's too. Made as root's, they would shut the user out of a part of their own
//! home, and `systemd-tmpfiles` would refuse to pass through them.

use anyhow::Result;

use crate::config::paths;
use crate::config::rendered::DIRECTORY_MODE;
use crate::image::accounts::Accounts;
use crate::image::record::{self, Entry, Kind};
use crate::image::view::View;

const HOMES: &str = "/var/home";
const HOME_MODE: u32 = 0o700;

pub fn place(view: &mut View<'_>, accounts: &Accounts) -> Result<()> {
    let mut in_var = Vec::new();
    for (path, entry) in &view.entries {
        if record::is_in_var(path) && entry.kind != Kind::Absent {
            in_var.push(path.clone());
        }
    }

    for path in in_var {
        place_above(view, accounts, &path)?;
    }
    Ok(())
}

fn place_above(view: &mut View<'_>, accounts: &Accounts, path: &str) -> Result<()> {
    let mut directories: Vec<&str> = paths::ancestors(path).collect();
    directories.reverse();

    let mut user = None;
    for directory in directories {
        if let Some(entry) = view.entries.get(directory) {
            user = (entry.uid != 0).then_some(entry.owner());
            continue;
        }

        let mut mode = DIRECTORY_MODE;
        if let Some(owner) = owner_of_home(view, accounts, directory) {
            user = Some(owner);
            mode = HOME_MODE;
        }

        if let Some(owner) = user
            && !view.exists(directory)
        {
            view.put(directory.to_owned(), Entry::new(Kind::Parent, mode, owner))?;
        }
    }
    Ok(())
}

fn owner_of_home(view: &View<'_>, accounts: &Accounts, directory: &str) -> Option<(u32, u32)> {
    if paths::parent(directory) != HOMES {
        return None;
    }

    let account = accounts.account(paths::file_name(directory))?;
    let home = view.resolve(&account.home, true).ok()?;

    (home == directory).then_some((account.uid, account.gid))
}
