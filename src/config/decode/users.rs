//! Decodes Ignition's `passwd` section.
//!
//! An image cannot change a node's accounts, so only SSH keys and passwords are taken from it.

use anyhow::{Result, ensure};

use super::version::Version;
use crate::config::fields::Fields;

/// What Ignition can say of an account, and only a first boot acts on.
const ACCOUNT_FIELDS: [&str; 12] = [
    "uid",
    "gecos",
    "homeDir",
    "noCreateHome",
    "primaryGroup",
    "groups",
    "noUserGroup",
    "noLogInit",
    "shell",
    "shouldExist",
    "system",
    "create",
];

#[derive(Clone, Debug)]
pub struct User {
    pub name: String,
    /// Where its config has it, for messages.
    pub pointer: String,
    pub ssh_keys: Vec<String>,
    /// Whether the config has a list of keys, be it empty.
    pub lists_keys: bool,
    /// The empty string takes back an earlier config's password.
    pub password_hash: Option<String>,
}

pub fn users(passwd: &mut Fields<'_>, version: Version) -> Vec<User> {
    passwd.warn_if_given(
        &["groups"],
        "not applied, since an image cannot change a node's accounts; use a sysusers.d file",
    );

    passwd.list("users", |fields| user(fields, version))
}

fn user(fields: &mut Fields<'_>, version: Version) -> Option<User> {
    let name = fields.required("name")?;
    fields.check("name", check_name(name, version));
    fields.set_name(name);

    fields.warn_if_given(
        &ACCOUNT_FIELDS,
        "not applied: laminate sets only SSH keys and passwords; use a sysusers.d file",
    );

    Some(User {
        name: name.to_owned(),
        pointer: fields.pointer(),
        password_hash: password_hash(fields),
        lists_keys: fields.is_list("sshAuthorizedKeys"),
        ssh_keys: ssh_keys(fields),
    })
}

fn check_name(name: &str, version: Version) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-$".contains(c);

    ensure!(
        !name.starts_with('-') && name.chars().all(is_allowed),
        "{name:?} is not a user name; use letters, digits and ._-"
    );
    ensure!(
        !version.is_2() || name == "core",
        "spec 2.2 allows only core, not {name:?}; use spec 3.4.0"
    );

    Ok(())
}

fn password_hash(fields: &mut Fields<'_>) -> Option<String> {
    let hash = fields.text("passwordHash")?.trim();

    if hash.contains(|c: char| c == ':' || c.is_control()) {
        let problem = "it holds a colon or a line break; make it with `openssl passwd -6`";
        fields.refuse("passwordHash", problem);
    }

    Some(hash.to_owned())
}

/// An item may hold several keys, one on each line.
fn ssh_keys(fields: &mut Fields<'_>) -> Vec<String> {
    let items = fields.texts("sshAuthorizedKeys");

    let mut keys = Vec::new();
    for line in items.into_iter().flat_map(str::lines) {
        let key = line.trim();
        if !key.is_empty() {
            keys.push(key.to_owned());
        }
    }

    keys
}
