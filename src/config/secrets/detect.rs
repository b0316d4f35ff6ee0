//! Tells which of a config's files are secret, by their paths and by their contents.

use std::sync::LazyLock;

use super::patterns::Patterns;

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

/// The keys of a NetworkManager connection that hold a secret.
const CONNECTION_KEYS: [&str; 7] = [
    "psk",
    "password",
    "private-key",
    "preshared-key",
    "wep-key",
    "mka-cak",
    "pin",
];

/// `extra` are the pool's own `secretPaths`.
pub fn is_secret(path: &str, bytes: &[u8], extra: &Patterns) -> bool {
    if bytes.is_empty() {
        return false;
    }

    is_credential_file(path) || extra.matches(path) || holds_credential(path, bytes)
}

fn is_credential_file(path: &str) -> bool {
    static KNOWN: LazyLock<Option<Patterns>> =
        LazyLock::new(|| Patterns::new(&CREDENTIAL_FILES).ok());

    // A mistake in the list would make every file secret, rather than none.
    KNOWN.as_ref().is_none_or(|known| known.matches(path))
}

fn holds_credential(path: &str, bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    if holds_private_key(&text) {
        return true;
    }

    let is_connection =
        path.ends_with(".nmconnection") || path.contains("/NetworkManager/system-connections/");

    is_connection && text.lines().any(is_secret_setting)
}

/// A key starts on the line after its header, or after an escaped line end in JSON. A script that
/// only names the header has none.
fn holds_private_key(text: &str) -> bool {
    const LINE_ENDS: [&str; 4] = ["\n", "\r", "\\n", "\\r"];

    for header in ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----"] {
        for after_header in text.split(header).skip(1) {
            let rest = after_header.trim_start_matches([' ', '\t']);
            if LINE_ENDS.iter().any(|end| rest.starts_with(end)) {
                return true;
            }
        }
    }

    false
}

/// Also matches keys such as `wep-key0` and `private-key-password`.
fn is_secret_setting(line: &str) -> bool {
    let Some((key, _)) = line.split_once('=') else {
        return false;
    };
    let key = key.trim().trim_end_matches(|c: char| c.is_ascii_digit());

    CONNECTION_KEYS
        .iter()
        .any(|secret| match key.strip_suffix(secret) {
            Some(start) => start.is_empty() || start.ends_with('-'),
            None => false,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_told_by_their_contents() {
        let connection = "/etc/NetworkManager/system-connections/wifi";
        let key_in_json = r#"{"key": "-----BEGIN PRIVATE KEY-----\nabc"}"#;
        let script = "grep -- '-----BEGIN PRIVATE KEY-----' file\n";

        for (path, text, is_secret) in [
            ("/etc/a.json", key_in_json, true),
            ("/etc/a.sh", script, false),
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
    fn credentials_are_told_by_their_paths() {
        let no_extra = Patterns::new(&[""; 0]).unwrap();

        for path in [
            "/root/.docker/config.json",
            "/etc/a/b/c.keytab",
            "/etc/krb5.keytab",
            "/etc/pki/tls/private/.a/b",
        ] {
            assert!(is_secret(path, b"x", &no_extra), "{path}");
        }
    }
}
