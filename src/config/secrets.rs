//! Takes credentials out of a rendered config, before anything is named, pushed or shown.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::hmac;
use bytes::Bytes;
use glob::{MatchOptions, Pattern};

use super::rendered::{Kind, Password, Rendered, SecretId};

pub type Secrets = BTreeMap<SecretId, Bytes>;

/// `docs/configs.md` lists these.
const CREDENTIAL_FILES: [&str; 23] = [
    "/var/lib/kubelet/config.json",
    "/var/lib/kubelet/kubeconfig",
    "/etc/kubernetes/kubeconfig",
    "/etc/mco/internal-registry-pull-secret.json",
    "/**/ostree/auth.json",
    "/**/containers/auth.json",
    "/**/.docker/config.json",
    "/**/.kube/config",
    "/**/.aws/credentials",
    "/**/.netrc",
    "/**/.ssh/id_rsa",
    "/**/.ssh/id_dsa",
    "/**/.ssh/id_ecdsa",
    "/**/.ssh/id_ed25519",
    "/etc/ssh/ssh_host_*_key",
    "/etc/pki/entitlement/**",
    "/etc/pki/tls/private/**",
    "/etc/shadow",
    "/etc/gshadow",
    "/etc/ipsec.secrets",
    "/etc/ipsec.d/*.secrets",
    "/etc/chrony.keys",
    "/etc/**/*.keytab",
];

/// CoreOS's links into `/var`. A pattern covers a file under either name.
const ALIASES: [(&str, &str); 5] = [
    ("/usr/local/", "/var/usrlocal/"),
    ("/opt/", "/var/opt/"),
    ("/home/", "/var/home/"),
    ("/root/", "/var/roothome/"),
    ("/srv/", "/var/srv/"),
];

/// Path patterns, in which `*` stays within one directory and `**` does not.
pub struct Patterns(Vec<Pattern>);

impl Patterns {
    pub fn new(patterns: &[impl AsRef<str>]) -> Result<Self> {
        let mut all = Vec::new();
        for pattern in patterns.iter().map(AsRef::as_ref) {
            ensure!(
                pattern.starts_with('/'),
                "{pattern:?} is relative; start it with /"
            );
            ensure!(
                !pattern.contains('{'),
                "{pattern:?} has braces, which are not expanded; list each path"
            );
            // A directory stands for all that is in it.
            let inside =
                (!pattern.ends_with('*')).then(|| format!("{}/**", pattern.trim_end_matches('/')));
            for form in inside.iter().map(String::as_str).chain([pattern]) {
                all.push(Pattern::new(form).with_context(|| format!("{pattern:?} is not a glob"))?);
            }
        }
        Ok(Self(all))
    }

    pub fn matches(&self, path: &str) -> bool {
        let both_ways = ALIASES
            .iter()
            .flat_map(|(link, real)| [(link, real), (real, link)]);
        let mut aliases =
            both_ways.filter_map(|(from, to)| Some(format!("{to}{}", path.strip_prefix(from)?)));
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        let is_match = |path: &str| {
            self.0
                .iter()
                .any(|pattern| pattern.matches_with(path, options))
        };
        is_match(path) || aliases.any(|alias| is_match(&alias))
    }
}

/// Replaces each secret in `rendered` by its name under `key`, and returns them.
pub fn take(rendered: &mut Rendered, extra: &Patterns, key: &[u8]) -> Result<Secrets> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key);
    let mut secrets = Secrets::new();
    let mut keep = |bytes: Bytes| {
        let id = hex::encode(hmac::sign(&key, &bytes));
        secrets.insert(id.clone(), bytes);
        id
    };
    for (path, entry) in &mut rendered.entries {
        match &entry.kind {
            Kind::File(bytes) if is_secret(path, bytes, extra) => {
                entry.kind = Kind::Secret(keep(bytes.clone()))
            }
            Kind::Appended(bytes) => ensure!(
                !is_secret(path, bytes, extra),
                "{path} is secret, and laminate cannot append to the base's copy outside the image; \
                 give the whole file in contents.source"
            ),
            _ => {}
        }
    }
    for user in rendered.users.values_mut() {
        if let Some(Password::Hash(hash)) = &user.password {
            user.password = Some(Password::Secret(keep(hash.clone().into())));
        }
    }
    Ok(secrets)
}

/// Removes the secrets from a config that no cluster will deliver them for, and says what they were.
pub fn leave_out(rendered: &mut Rendered, extra: &Patterns) -> Result<Vec<String>> {
    take(rendered, extra, b"")?;
    let files = rendered
        .entries
        .extract_if(.., |_, entry| matches!(entry.kind, Kind::Secret(_)));
    let mut left_out: Vec<String> = files.map(|(path, _)| path).collect();
    for (name, user) in &mut rendered.users {
        left_out.extend(
            user.password
                .take()
                .map(|_| format!("the password of {name}")),
        );
    }
    rendered.users.retain(|_, user| !user.ssh_keys.is_empty());
    Ok(left_out)
}

fn is_secret(path: &str, bytes: &[u8], extra: &Patterns) -> bool {
    static KNOWN: LazyLock<Option<Patterns>> =
        LazyLock::new(|| Patterns::new(&CREDENTIAL_FILES).ok());
    let known = KNOWN.as_ref().is_none_or(|known| known.matches(path));
    !bytes.is_empty() && (known || extra.matches(path) || holds_credential(path, bytes))
}

fn holds_credential(path: &str, bytes: &[u8]) -> bool {
    const CONNECTION_KEYS: [&str; 7] = [
        "psk",
        "password",
        "private-key",
        "preshared-key",
        "wep-key",
        "mka-cak",
        "pin",
    ];
    let text = String::from_utf8_lossy(bytes);
    // A key starts on the next line, or after an escaped line end in JSON. A script that only names the header has none.
    let has_key = ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----"]
        .iter()
        .flat_map(|header| text.split(header).skip(1))
        .any(|rest| {
            let rest = rest.trim_start_matches([' ', '\t']);
            rest.starts_with(['\n', '\r']) || rest.starts_with("\\n") || rest.starts_with("\\r")
        });
    let is_connection =
        path.ends_with(".nmconnection") || path.contains("/NetworkManager/system-connections/");
    let is_secret_setting = |(key, _): (&str, &str)| {
        let key = key.trim().trim_end_matches(|c: char| c.is_ascii_digit());
        CONNECTION_KEYS.iter().any(|secret| {
            key == *secret
                || key
                    .strip_suffix(secret)
                    .is_some_and(|start| start.ends_with('-'))
        })
    };
    has_key
        || (is_connection
            && text
                .lines()
                .filter_map(|line| line.split_once('='))
                .any(is_secret_setting))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::tests::{file, ignition, render};
    use super::*;

    fn config() -> Rendered {
        let files = [
            file("/var/lib/kubelet/config.json", "hunter1"),
            file("/usr/local/etc/key", "hunter2"),
            file(
                "/etc/app/tls.pem",
                "-----BEGIN EC PRIVATE KEY-----\nhunter3\n",
            ),
            file("/etc/motd", "hello"),
        ];
        let users = json!([{"name": "core", "passwordHash": "hunter4"}]);
        render(&[ignition(
            "a",
            json!({"storage": {"files": files}, "passwd": {"users": users}}),
        )])
        .unwrap()
        .rendered
    }

    #[test]
    fn nothing_secret_stays_and_names_depend_on_the_key() {
        let extra = Patterns::new(&["/var/usrlocal/etc"]).unwrap();
        let (mut one, mut other) = (config(), config());
        let secrets = take(&mut one, &extra, b"one").unwrap();
        take(&mut other, &extra, b"other").unwrap();
        assert_eq!(secrets.len(), 4);
        let plain: Vec<_> = one
            .entries
            .iter()
            .filter(|(_, entry)| !matches!(entry.kind, Kind::Secret(_)))
            .collect();
        assert_eq!(plain.len(), 1);
        assert!(
            !String::from_utf8(one.to_bytes())
                .unwrap()
                .contains("hunter")
        );
        assert_ne!(one.name("worker"), other.name("worker"));
    }

    #[test]
    fn offline_they_are_left_out_and_named() {
        let mut rendered = config();
        let left_out = leave_out(&mut rendered, &Patterns::new(&[""; 0]).unwrap()).unwrap();
        assert_eq!(
            left_out,
            [
                "/etc/app/tls.pem",
                "/var/lib/kubelet/config.json",
                "the password of core"
            ]
        );
        assert_eq!((rendered.entries.len(), rendered.users.len()), (2, 0));
    }

    #[test]
    fn credentials_are_told_by_their_contents() {
        let connection = "/etc/NetworkManager/system-connections/wifi";
        for (path, text, is_secret) in [
            (
                "/etc/a.json",
                r#"{"key": "-----BEGIN PRIVATE KEY-----\nabc"}"#,
                true,
            ),
            (
                "/etc/a.sh",
                "grep -- '-----BEGIN PRIVATE KEY-----' file\n",
                false,
            ),
            (connection, "psk = abc", true),
            (connection, "wep-key0=abc", true),
            (connection, "private-key-password=abc", true),
            (connection, "psk-flags=1\nid=a", false),
            ("/etc/other", "psk=abc", false),
        ] {
            assert_eq!(holds_credential(path, text.as_bytes()), is_secret, "{text}");
        }
    }

    #[test]
    fn a_star_stays_in_its_directory() {
        let patterns = Patterns::new(&["/etc/a/*", "/etc/b/**"]).unwrap();
        assert!(
            patterns.matches("/etc/a/x")
                && patterns.matches("/etc/b/x/y")
                && !patterns.matches("/etc/a/x/y")
        );
        assert!(Patterns::new(&["/etc/{a,b}"]).is_err() && Patterns::new(&["/etc/[a"]).is_err());
        let none = Patterns::new(&[""; 0]).unwrap();
        for path in [
            "/root/.docker/config.json",
            "/etc/a/b/c.keytab",
            "/etc/krb5.keytab",
            "/etc/pki/tls/private/.a/b",
        ] {
            assert!(is_secret(path, b"x", &none), "{path}");
        }
    }
}
