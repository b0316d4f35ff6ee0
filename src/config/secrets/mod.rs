//! Takes credentials out of a rendered config, before anything is named, pushed or shown.
//!
//! Each is replaced by an ID. The controller hands the bytes to nodes outside the image.

mod detect;
mod patterns;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use aws_lc_rs::hmac;
use bytes::Bytes;

use self::detect::is_secret;
pub use self::patterns::Patterns;
use super::rendered::{Kind, Password, Rendered, SecretId};

pub type Secrets = BTreeMap<SecretId, Bytes>;

/// Replaces each secret in `rendered` by its name under `key`, and returns them.
pub fn take(rendered: &mut Rendered, extra: &Patterns, key: &[u8]) -> Result<Secrets> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key);
    let mut secrets = Secrets::new();
    let mut store = |bytes: Bytes| {
        let id = hex::encode(hmac::sign(&key, &bytes));
        secrets.insert(id.clone(), bytes);
        id
    };

    for (path, entry) in &mut rendered.entries {
        match &entry.kind {
            Kind::File(bytes) if is_secret(path, bytes, extra) => {
                let id = store(bytes.clone());
                entry.kind = Kind::Secret(id);
            }
            Kind::Appended(bytes) if is_secret(path, bytes, extra) => bail!(
                "{path} is secret, and laminate cannot append to the base's copy \
                 outside the image; give the whole file in contents.source"
            ),
            _ => {}
        }
    }

    for user in rendered.users.values_mut() {
        if let Some(Password::Hash(hash)) = &user.password {
            let id = store(hash.clone().into());
            user.password = Some(Password::Secret(id));
        }
    }

    Ok(secrets)
}

/// Those of the `known` secrets that the config has.
pub fn named_in(rendered: &Rendered, mut known: Secrets) -> Secrets {
    let mut ids = BTreeSet::new();

    for entry in rendered.entries.values() {
        if let Kind::Secret(id) = &entry.kind {
            ids.insert(id);
        }
    }
    for user in rendered.users.values() {
        if let Some(Password::Secret(id)) = &user.password {
            ids.insert(id);
        }
    }

    known.retain(|id, _| ids.contains(id));
    known
}

/// Removes the secrets from a config that no cluster will deliver them for, and says what they
/// were.
pub fn leave_out(rendered: &mut Rendered, extra: &Patterns) -> Result<Vec<String>> {
    take(rendered, extra, b"")?;

    let files = rendered
        .entries
        .extract_if(.., |_, entry| matches!(entry.kind, Kind::Secret(_)));
    let mut left_out: Vec<String> = files.map(|(path, _)| path).collect();

    for (name, user) in &mut rendered.users {
        if user.password.is_some() {
            user.password = None;
            left_out.push(format!("the password of {name}"));
        }
    }
    rendered.users.retain(|_, user| !user.ssh_keys.is_empty());

    Ok(left_out)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::tests::{file, ignition, render};

    fn config() -> Rendered {
        let config = json!({
            "storage": {"files": [
                file("/var/lib/kubelet/config.json", "hunter1"),
                file("/usr/local/etc/key", "hunter2"),
                file("/etc/app/tls.pem", "-----BEGIN EC PRIVATE KEY-----\nhunter3\n"),
                file("/etc/motd", "hello"),
            ]},
            "passwd": {"users": [{"name": "core", "passwordHash": "hunter4"}]},
        });

        render(&[ignition("a", config)]).unwrap().rendered
    }

    #[test]
    fn nothing_secret_stays_and_names_depend_on_the_key() {
        let extra = Patterns::new(&["/var/usrlocal/etc"]).unwrap();
        let mut one = config();
        let mut other = config();

        let secrets = take(&mut one, &extra, b"one").unwrap();
        take(&mut other, &extra, b"other").unwrap();

        let is_plain = |path: &&String| !matches!(one.entries[*path].kind, Kind::Secret(_));
        let plain: Vec<&String> = one.entries.keys().filter(is_plain).collect();
        let stored = String::from_utf8(one.to_bytes()).unwrap();
        assert_eq!(secrets.len(), 4);
        assert_eq!(plain, ["/etc/motd"]);
        assert!(!stored.contains("hunter"));
        assert_ne!(one.name("worker"), other.name("worker"));
    }

    #[test]
    fn offline_they_are_left_out_and_named() {
        let no_extra = Patterns::new(&[""; 0]).unwrap();
        let mut rendered = config();

        let left_out = leave_out(&mut rendered, &no_extra).unwrap();

        assert_eq!(
            left_out,
            [
                "/etc/app/tls.pem",
                "/var/lib/kubelet/config.json",
                "the password of core"
            ]
        );
        assert_eq!(rendered.entries.len(), 2);
        assert!(rendered.users.is_empty());
    }
}
