//! Ignition's `passwd` section.

use anyhow::Result;

use super::Version;
use super::fields::Fields;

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
    pub ssh_keys: Vec<String>,
    /// The empty string takes back an earlier config's password.
    pub password_hash: Option<String>,
}

pub(super) fn users(passwd: &mut Fields<'_>, version: Version) -> Result<Vec<User>> {
    if passwd.has("groups") {
        passwd.warn(
            "groups",
            "not applied, since an image cannot change a node's accounts; use a sysusers.d file",
        );
    }
    passwd.list("users", |fields| user(fields, version))
}

fn user(fields: &mut Fields<'_>, version: Version) -> Result<User> {
    let name = fields.required("name")?;
    if name.starts_with('-')
        || !name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-$".contains(c))
    {
        return Err(fields.error(
            "name",
            format!("{name:?} is not a user name; use letters, digits and ._-"),
        ));
    }
    if version.is_2() && name != "core" {
        return Err(fields.error(
            "name",
            format!("spec 2.2 allows only core, not {name:?}; use spec 3.4.0"),
        ));
    }
    fields.call(name);
    for field in ACCOUNT_FIELDS {
        if fields.has(field) {
            fields.warn(
                field,
                "not applied: laminate sets only SSH keys and passwords; use a sysusers.d file",
            );
        }
    }
    let password_hash = fields.text("passwordHash")?.map(str::trim);
    if password_hash.is_some_and(|hash| hash.contains(|c: char| c == ':' || c.is_control())) {
        return Err(fields.error(
            "passwordHash",
            "it holds a colon or a line break; make it with `openssl passwd -6`",
        ));
    }
    let lines = fields
        .texts("sshAuthorizedKeys")?
        .into_iter()
        .flat_map(str::lines)
        .map(str::trim);
    Ok(User {
        name: name.to_owned(),
        ssh_keys: lines
            .filter(|line| !line.is_empty())
            .map(str::to_owned)
            .collect(),
        password_hash: password_hash.map(str::to_owned),
    })
}
