//! Places all that a rendered config declares in a [`View`] of the host's tree.
//!
//! This is where the base first matters: paths follow its links, owners' names become its IDs, and
//! appends and hard links get its bytes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use super::parents;
use crate::config::budget::Budget;
use crate::config::paths::{self, MASK_TARGET};
use crate::config::rendered::{
    self, DIRECTORY_MODE, FILE_MODE, Kind as Declared, Password, Rendered,
};
use crate::config::trust;
use crate::image::accounts::Accounts;
use crate::image::archive::ROOT;
use crate::image::error::Needs;
use crate::image::facts::Shape;
use crate::image::record::{self, Entry, Kind};
use crate::image::view::View;
use crate::image::{sshd, units};

/// Entries are placed in this order.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Other paths may lead through them.
    Links,
    /// They give the IDs of other entries' owners.
    AccountFiles,
    Others,
    /// Their targets must be there.
    HardLinks,
}

struct Placer<'a, 'base> {
    view: &'a mut View<'base>,
    rendered: &'a Rendered,
    /// Files of the base, by SHA-256.
    fetched: &'a BTreeMap<String, Bytes>,
    accounts: Accounts,
    /// Contents are counted again here, now with what they take from the base.
    budget: Budget,
}

/// Returns the ID of each user's password, since those have no path.
pub fn config(
    view: &mut View<'_>,
    rendered: &Rendered,
    fetched: &BTreeMap<String, Bytes>,
) -> Result<BTreeMap<String, String>> {
    let accounts = Accounts::of(view);
    let mut placer = Placer {
        view,
        rendered,
        fetched,
        accounts,
        budget: Budget::default(),
    };

    placer.place_entries(Phase::Links)?;
    placer.place_entries(Phase::AccountFiles)?;
    placer.accounts = Accounts::of(placer.view);
    placer.place_entries(Phase::Others)?;
    placer.place_entries(Phase::HardLinks)?;

    units::enable_and_disable(placer.view, &rendered.enabled)?;
    let passwords = placer.place_users()?;
    parents::place(placer.view, &placer.accounts)?;
    placer.warn_of_untrusted_anchors();

    Ok(passwords)
}

impl Phase {
    fn of(path: &str, entry: &rendered::Entry) -> Self {
        match entry.kind {
            Declared::Link(_) => Self::Links,
            _ if Accounts::are_read_from(path) => Self::AccountFiles,
            Declared::HardLink(_) => Self::HardLinks,
            _ => Self::Others,
        }
    }
}

impl Placer<'_, '_> {
    fn place_entries(&mut self, phase: Phase) -> Result<()> {
        for (path, entry) in &self.rendered.entries {
            if Phase::of(path, entry) == phase {
                self.place_entry(path, entry)
                    .with_context(|| path.clone())?;
            }
        }

        Ok(())
    }

    fn place_entry(&mut self, declared_path: &str, declared: &rendered::Entry) -> Result<()> {
        let path = self.path_on_host(declared_path, &declared.kind)?;

        // A real unit file of the base is no mask, and stays.
        if declared.kind == Declared::Unmasked && self.base_has_other_than_mask(&path) {
            return Ok(());
        }

        let mut entry = self.default_entry(&path, &declared.kind)?;
        self.count_contents(&entry, &declared.kind)?;

        if let Some(mode) = declared.mode {
            entry.mode = mode;
        }
        if let Some(user) = &declared.user {
            entry.uid = self.accounts.uid(user)?;
        }
        if let Some(group) = &declared.group {
            entry.gid = self.accounts.gid(group)?;
        }
        if declared_path != path {
            entry.declared = Some(declared_path.to_owned());
        }
        entry.appended = matches!(declared.kind, Declared::Appended(_));

        if paths::is_dropped_by_ostree(&path) {
            self.view.warnings.push(format!(
                "{declared_path}: most ostree hosts drop what is outside /etc, /usr and /var; \
                 move it"
            ));
        }
        self.view.put(path.clone(), entry)?;

        // A new link may close a loop with the base's links.
        self.view.resolve(&path, true)?;

        Ok(())
    }

    fn count_contents(&mut self, entry: &Entry, declared: &Declared) -> Result<()> {
        let Kind::File { sha256 } = &entry.kind else {
            return Ok(());
        };
        let size = self.view.contents.get(sha256).map_or(0, Bytes::len);

        match declared {
            Declared::HardLink(_) => self.budget.spend_on_hard_link(size),
            _ => self.budget.spend_on_total(size),
        }
    }

    fn path_on_host(&self, declared_path: &str, kind: &Declared) -> Result<String> {
        // A file replaces a link at its path. A directory or an append means what it leads to.
        let follows_last_link = matches!(kind, Declared::Directory | Declared::Appended(_));
        let path = self.view.resolve(declared_path, follows_last_link)?;
        paths::check_not_reserved(&path)?;

        if let Some(other) = self.view.entries.get(&path) {
            let other_path = other.declared.as_deref().unwrap_or(&path);
            bail!("it is the same path on the host as {other_path}; keep one of them");
        }

        Ok(path)
    }

    fn base_has_other_than_mask(&self, path: &str) -> bool {
        self.view
            .base
            .get(path)
            .is_some_and(|fact| fact.detail != MASK_TARGET)
    }

    /// The entry, with the mode and owner that it has unless the config gives others.
    fn default_entry(&mut self, path: &str, declared: &Declared) -> Result<Entry> {
        let kind = match declared {
            Declared::Absent | Declared::Unmasked => return Ok(Entry::absent()),
            Declared::HardLink(target) => return self.copy_of_target(path, target),
            Declared::Directory => Kind::Directory,
            Declared::Link(target) => Kind::Link {
                target: target.clone(),
            },
            Declared::File(bytes) => self.view.store_file(bytes.clone()),
            Declared::Appended(bytes) => {
                let whole = [self.base_bytes(path)?, bytes.clone()].concat();
                self.view.store_file(whole.into())
            }
            Declared::Secret(id) => {
                ensure!(
                    record::is_writable(path),
                    "it is secret, and so stays out of the image, \
                     but only /etc and /var can be written on a node; move it"
                );
                Kind::Secret { id: id.clone() }
            }
        };

        let mut entry = match self.view.base.get(path) {
            Some(fact) if fact.shape != Shape::Link => Entry::new(kind, fact.mode, fact.owner),
            _ if kind == Kind::Directory => Entry::new(kind, DIRECTORY_MODE, ROOT),
            _ => Entry::new(kind, FILE_MODE, ROOT),
        };
        if matches!(entry.kind, Kind::Link { .. }) {
            entry.mode = record::LINK_MODE;
        }

        Ok(entry)
    }

    /// A layer may hold no hard link, since the importer would look for its target in the ostree
    /// repository.
    fn copy_of_target(&mut self, link: &str, target: &str) -> Result<Entry> {
        let target = self
            .view
            .resolve(&paths::absolute_target(link, target), true)?;
        ensure!(
            self.view.shape_at(&target) == Some(Shape::File),
            "the hard link's target {target} is no file in the base or a config; \
             correct it, or drop `hard`"
        );

        if let Some(placed) = self.view.entries.get(&target) {
            return Ok(Entry::new(placed.kind.clone(), placed.mode, placed.owner()));
        }

        let fact = self
            .view
            .base
            .get(&target)
            .context("the hard link's target is gone")?;
        let bytes = self.base_bytes(&target)?;
        let kind = self.view.store_file(bytes);

        Ok(Entry::new(kind, fact.mode, fact.owner))
    }

    /// Empty if the base has no such file.
    fn base_bytes(&self, path: &str) -> Result<Bytes> {
        let fact = match self.view.base.get(path) {
            Some(fact) if fact.shape == Shape::File => fact,
            _ => return Ok(Bytes::new()),
        };

        if let Some(bytes) = fact.content {
            return Ok(bytes);
        }

        let sha256 = fact.detail;
        match self.fetched.get(&sha256) {
            Some(bytes) => Ok(bytes.clone()),
            None => Err(Needs {
                path: path.to_owned(),
                sha256,
            }
            .into()),
        }
    }

    /// Places SSH keys, and returns the ID of each user's password.
    fn place_users(&mut self) -> Result<BTreeMap<String, String>> {
        let mut passwords = BTreeMap::new();

        for (name, user) in &self.rendered.users {
            let Some(account) = self.accounts.account(name) else {
                self.view.warnings.push(format!(
                    "the base has no user {name}, so no keys or password are set for it; \
                     declare it with a fixed ID and a home in /etc/sysusers.d"
                ));
                continue;
            };

            sshd::place_keys(self.view, &account, &user.ssh_keys)
                .with_context(|| format!("the SSH keys of {name}"))?;

            match &user.password {
                Some(Password::Secret(id)) => {
                    passwords.insert(name.clone(), id.clone());
                }
                Some(Password::Hash(_)) => {
                    bail!("the password of {name} was not taken out of the config");
                }
                None => {}
            }
        }

        if self.view.entries.values().any(|entry| entry.ssh_keys) {
            sshd::point_at_keys(self.view)?;
        }

        Ok(passwords)
    }

    fn warn_of_untrusted_anchors(&mut self) {
        for store in &trust::STORES {
            let program = store.program;
            let anchor = self
                .rendered
                .entries
                .keys()
                .find(|path| store.is_anchor(path));

            if let Some(anchor) = anchor
                && !self.is_installed(program)
            {
                self.view.warnings.push(format!(
                    "{anchor}: the base has no {program}, so nothing trusts it; \
                     install ca-certificates"
                ));
            }
        }
    }

    fn is_installed(&self, program: &str) -> bool {
        let is_in = |directory: &str| self.view.exists(&format!("{directory}/{program}"));

        is_in("/usr/bin") || is_in("/usr/sbin")
    }
}
