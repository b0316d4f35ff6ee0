//! A rendered config over a base → the config layer.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use bytes::Bytes;

use super::accounts::Accounts;
use super::archive::{self, Body, Member, Packed};
use super::facts::{Fact, Facts, Shape};
use super::record::{self, Entry, Kind, Record};
use super::view::View;
use super::{Unfit, built, sshd, units};
use crate::api::{describe, sha256_hex};
use crate::config::rendered::{self, DIRECTORY_MODE, FILE_MODE, Password, Rendered};
use crate::config::{paths, trust};

/// Rises with each release that corrects what a layer holds. A rebuild that was asked for under an
/// earlier value does not count as a request for the corrections since.
pub const VERSION: u32 = 2;

const BOOTC_ARGUMENTS: &str = "/usr/lib/bootc/kargs.d/laminate.toml";
const TMPFILES: &str = "/usr/lib/tmpfiles.d/laminate.conf";

/// A record, and the bytes of the files in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigLayer {
    pub record: Record,
    /// By SHA-256.
    pub contents: BTreeMap<String, Bytes>,
}

/// The layer needs a file of the base whose bytes are not among the facts. Fetch it and try again.
#[derive(Debug, thiserror::Error)]
#[error("the bytes of the base's {path} are needed")]
pub struct Needs {
    pub path: String,
    pub sha256: String,
}

pub struct Made {
    pub layer: ConfigLayer,
    pub packed: Packed,
    pub warnings: Vec<String>,
}

/// Who will look for the files.
#[derive(Clone, Copy)]
pub enum Reader<'a> {
    /// `built_on` is the pool's base, where container builds lie between it and this layer.
    Node { built_on: Option<&'a Facts> },
    /// No daemon puts `/var` content in place for a container build, so it is at its own path too.
    Build,
}

/// Fails with [`Needs`] or [`Unfit`]. `fetched` answers earlier `Needs`, by SHA-256.
pub fn make(
    reader: Reader<'_>,
    rendered: &Rendered,
    base: &Facts,
    fetched: &BTreeMap<String, Bytes>,
) -> Result<Made> {
    let as_unfit = |error: anyhow::Error| match error.downcast::<Needs>() {
        Ok(needs) => anyhow::Error::new(needs),
        Err(error) => Unfit(describe(&error)).into(),
    };
    let mut view = View {
        base,
        entries: BTreeMap::new(),
        contents: BTreeMap::new(),
        warnings: Vec::new(),
    };
    let passwords = place_all(&mut view, rendered, fetched).map_err(as_unfit)?;
    let built = match reader {
        Reader::Node {
            built_on: Some(built_on),
        } => built::carry(&mut view, built_on).map_err(as_unfit)?,
        _ => BTreeMap::new(),
    };

    let mut members = members(&view);
    if matches!(reader, Reader::Build) {
        members.extend(built::scaffolding(base));
        for path in view.entries.keys().filter(|path| path.starts_with("/var/")) {
            members.extend(
                members
                    .get(&record::carried_at(path))
                    .map(|member| (path.clone(), member.clone())),
            );
        }
    }

    let View {
        mut entries,
        contents,
        warnings,
        ..
    } = view;
    entries.retain(|path, _| !paths::is_volatile(path));
    let record = Record {
        version: record::VERSION,
        lower: base.tree.clone(),
        entries,
        built,
        passwords,
        kernel_arguments: rendered.kernel_arguments.clone(),
        fips: rendered.fips,
    };
    members.insert(
        record::PATH.to_owned(),
        Member::file(serde_json::to_vec(&record)?),
    );
    let first_boot = tmpfiles(&record);
    if !first_boot.is_empty() || base.get(TMPFILES).is_some() {
        members.insert(TMPFILES.to_owned(), Member::file(first_boot));
    }
    // Even when empty: bootc removes no argument if an image lacks the directory.
    if base.get("/usr/bin/bootc").is_some() {
        let arguments = toml::to_string(&BTreeMap::from([("kargs", &record.kernel_arguments)]))?;
        members.insert(BOOTC_ARGUMENTS.to_owned(), Member::file(arguments));
    }
    add_parents(&mut members, base);
    Ok(Made {
        layer: ConfigLayer { record, contents },
        packed: archive::pack(&members)?,
        warnings,
    })
}

impl ConfigLayer {
    /// Reads a layer that [`make`] packed.
    pub fn open(layer: &[u8]) -> Result<Self> {
        let mut files = archive::files(layer)?;
        let record = Record::parse(
            &files
                .remove(record::PATH)
                .context("the layer has no record")?,
        )?;
        Ok(Self {
            record,
            contents: files
                .into_values()
                .map(|bytes| (sha256_hex(&bytes), bytes))
                .collect(),
        })
    }

    /// The bytes of a file that the record lists.
    pub fn content(&self, path: &str) -> Option<&Bytes> {
        match &self.record.entries.get(path)?.kind {
            Kind::File { sha256 } => self.contents.get(sha256),
            _ => None,
        }
    }
}

/// Returns each user's password.
fn place_all(
    view: &mut View<'_>,
    rendered: &Rendered,
    fetched: &BTreeMap<String, Bytes>,
) -> Result<BTreeMap<String, String>> {
    // Links come first, since other paths may lead through them; then accounts, which name owners;
    // and hard links last, after their targets.
    let turn = |path: &str, entry: &rendered::Entry| match entry.kind {
        rendered::Kind::Link(_) => 0,
        _ if Accounts::are_read_from(path) => 1,
        rendered::Kind::HardLink(_) => 3,
        _ => 2,
    };
    let mut accounts = Accounts::of(view);
    for now in 0..4 {
        for (path, entry) in rendered
            .entries
            .iter()
            .filter(|(path, entry)| turn(path, entry) == now)
        {
            place(view, &accounts, path, entry, fetched).with_context(|| path.clone())?;
        }
        if now == 1 {
            accounts = Accounts::of(view);
        }
    }
    units::switch(view, &rendered.enabled)?;
    let mut passwords = BTreeMap::new();
    for (name, user) in &rendered.users {
        if !accounts
            .place_keys(view, name, user)
            .with_context(|| format!("the SSH keys of {name}"))?
        {
            let cure = "declare it with a fixed ID and a home in /etc/sysusers.d";
            view.warnings.push(format!(
                "the base has no user {name}, so no keys or password are set for it; {cure}"
            ));
            continue;
        }
        match &user.password {
            Some(Password::Secret(id)) => drop(passwords.insert(name.clone(), id.clone())),
            Some(Password::Hash(_)) => {
                bail!("the password of {name} was not taken out of the config")
            }
            None => {}
        }
    }
    if view.entries.values().any(|entry| entry.ssh_keys) {
        sshd::point_at_keys(view)?;
    }
    warn_of_untrusted_anchors(view, rendered);

    Ok(passwords)
}

fn warn_of_untrusted_anchors(view: &mut View<'_>, rendered: &Rendered) {
    for store in &trust::STORES {
        let Some(anchor) = rendered.entries.keys().find(|path| store.is_anchor(path)) else {
            continue;
        };
        let program = store.program;
        let is_installed =
            |directory: &&str| view.shape_at(&format!("{directory}/{program}")).is_some();

        if !["/usr/bin", "/usr/sbin"].iter().any(is_installed) {
            view.warnings.push(format!(
                "{anchor}: the base has no {program}, so nothing trusts it; install ca-certificates"
            ));
        }
    }
}

fn place(
    view: &mut View<'_>,
    accounts: &Accounts,
    declared: &str,
    entry: &rendered::Entry,
    fetched: &BTreeMap<String, Bytes>,
) -> Result<()> {
    use rendered::Kind as Declared;
    // A file replaces a link at its path. A directory or an append means what the link leads to.
    let path = view.resolve(
        declared,
        matches!(entry.kind, Declared::Directory | Declared::Appended(_)),
    )?;
    paths::check_not_reserved(&path)?;
    if let Some(other) = view.entries.get(&path) {
        bail!(
            "it is the same path on the host as {}; keep one of them",
            other.declared.as_deref().unwrap_or(&path)
        );
    }
    let existing = view.base.get(&path);
    let (mut mode, mut owner) = match existing.as_ref().filter(|fact| fact.shape != Shape::Link) {
        Some(fact) => (fact.mode, fact.owner),
        None => (
            if entry.kind == Declared::Directory {
                DIRECTORY_MODE
            } else {
                FILE_MODE
            },
            (0, 0),
        ),
    };
    let kind = match &entry.kind {
        Declared::File(bytes) => view.file(bytes.clone()),
        Declared::Appended(bytes) => view.file(
            [base_bytes(&path, existing, fetched)?, bytes.clone()]
                .concat()
                .into(),
        ),
        Declared::Secret(id) if record::is_writable(&path) => Kind::Secret { id: id.clone() },
        Declared::Secret(_) => bail!(
            "it is secret, and so stays out of the image, but only /etc and /var can be written on a node; move it"
        ),
        Declared::Directory => Kind::Directory,
        Declared::Link(target) => {
            mode = 0o777;
            Kind::Link {
                target: target.clone(),
            }
        }
        Declared::HardLink(target) => {
            let copied = copy_of(view, &path, target, fetched)?;
            (mode, owner) = (copied.mode, (copied.uid, copied.gid));
            copied.kind
        }
        // A real unit file of the base is no mask, and stays.
        Declared::Unmasked
            if existing
                .as_ref()
                .is_some_and(|fact| fact.detail != "/dev/null") =>
        {
            return Ok(());
        }
        Declared::Absent | Declared::Unmasked => {
            (mode, owner) = (0, (0, 0));
            Kind::Absent
        }
    };
    let uid = entry
        .user
        .as_ref()
        .map_or(Ok(owner.0), |user| accounts.uid(user))?;
    let gid = entry
        .group
        .as_ref()
        .map_or(Ok(owner.1), |group| accounts.gid(group))?;
    if !paths::is_volatile(&path)
        && !["/etc", "/usr", "/var"]
            .iter()
            .any(|top| paths::within(&path, top))
    {
        view.warnings.push(format!(
            "{declared}: most ostree hosts drop what is outside /etc, /usr and /var; move it"
        ));
    }
    let declared = Some(declared.to_owned()).filter(|declared| *declared != path);
    let appended = matches!(entry.kind, Declared::Appended(_));
    view.put(
        path.clone(),
        Entry {
            declared,
            appended,
            ..Entry::new(kind, entry.mode.unwrap_or(mode), (uid, gid))
        },
    )?;
    view.resolve(&path, true).map(drop)
}

/// A layer may hold no hard link, since the importer would look for its target in the ostree repository.
fn copy_of(
    view: &mut View<'_>,
    link: &str,
    target: &str,
    fetched: &BTreeMap<String, Bytes>,
) -> Result<Entry> {
    let absolute = if target.starts_with('/') {
        target.to_owned()
    } else {
        format!("{}/{target}", paths::split(link).0)
    };
    let target = view.resolve(&absolute, true)?;
    if view.shape_at(&target) != Some(Shape::File) {
        bail!(
            "the hard link's target {target} is no file in the base or a config; correct it, or drop `hard`"
        );
    }
    match (view.entries.get(&target), view.base.get(&target)) {
        (None, Some(fact)) => Ok(Entry::new(
            view.file(base_bytes(&target, Some(fact.clone()), fetched)?),
            fact.mode,
            fact.owner,
        )),
        (placed, _) => placed.cloned().context("the hard link's target is gone"),
    }
}

fn base_bytes(path: &str, fact: Option<Fact>, fetched: &BTreeMap<String, Bytes>) -> Result<Bytes> {
    let Some(fact) = fact.filter(|fact| fact.shape == Shape::File) else {
        return Ok(Bytes::new());
    };
    let known = fact.content.or_else(|| fetched.get(&fact.detail).cloned());
    Ok(known.ok_or(Needs {
        path: path.to_owned(),
        sha256: fact.detail,
    })?)
}

fn members(view: &View<'_>) -> BTreeMap<String, Member> {
    let member = |(path, entry): (&String, &Entry)| {
        let in_base = || !path.starts_with("/var/") && view.base.get(path).is_some();
        let body = match &entry.kind {
            Kind::File { sha256 } => Body::File(view.contents.get(sha256)?.clone()),
            Kind::Directory | Kind::Parent => Body::Directory,
            Kind::Link { target } => Body::Link(target.clone()),
            Kind::Absent if in_base() => Body::Whiteout,
            Kind::Absent | Kind::Secret { .. } => return None,
        };
        Some((
            record::carried_at(path),
            Member {
                body,
                mode: entry.mode,
                owner: (entry.uid, entry.gid),
            },
        ))
    };
    view.entries.iter().filter_map(member).collect()
}

/// Every parent is spelt out, as the base has it: an implied one would reset its mode.
fn add_parents(members: &mut BTreeMap<String, Member>, base: &Facts) {
    let parents: std::collections::BTreeSet<String> = members
        .keys()
        .flat_map(|path| paths::ancestors(path))
        .map(str::to_owned)
        .collect();
    for parent in parents {
        // The stash is closed, since its files have lost the protection of their own directories.
        let default = if parent == record::VAR_STASH {
            0o700
        } else {
            DIRECTORY_MODE
        };
        let fact = base
            .get(&parent)
            .filter(|fact| fact.shape == Shape::Directory);
        let (mode, owner) = fact.map_or((default, (0, 0)), |fact| (fact.mode, fact.owner));
        members.entry(parent).or_insert(Member {
            body: Body::Directory,
            mode,
            owner,
        });
    }
}

/// Gives a machine that is installed straight from the image its `/var` content.
fn tmpfiles(record: &Record) -> String {
    let escape = |text: &str| {
        text.replace('\\', "\\\\")
            .replace('%', "%%")
            .replace('"', "\\\"")
    };
    let line = |(path, entry): (&String, &Entry)| {
        let Entry { mode, uid, gid, .. } = entry;
        let (name, source) = (escape(path), escape(&record::carried_at(path)));
        match &entry.kind {
            Kind::File { .. } => Some(format!("C \"{name}\" - - - - {source}\n")),
            Kind::Directory => Some(format!("d \"{name}\" {mode:04o} {uid} {gid} -\n")),
            Kind::Parent => Some(format!("d \"{name}\" :{mode:04o} :{uid} :{gid} -\n")),
            Kind::Link { target } => Some(format!("L \"{name}\" - - - - {}\n", escape(target))),
            Kind::Absent | Kind::Secret { .. } => None,
        }
    };
    record
        .entries
        .iter()
        .filter(|(path, _)| path.starts_with("/var/"))
        .filter_map(line)
        .collect()
}
