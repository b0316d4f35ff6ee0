//! Where distributions keep extra CA certificates, and the program that makes them trusted.
//!
//! An anchor does nothing until that program has compiled it into the system's bundle. Builds, the
//! config layer and the daemon all go by this table.

use super::paths;

pub struct TrustStore {
    pub program: &'static str,
    /// The arguments with which it also forgets an anchor that was removed.
    pub afresh: &'static [&'static str],
    /// The directories that the program reads.
    pub anchors: &'static [&'static str],
    /// The file that it writes.
    pub bundle: &'static str,
}

pub const STORES: [TrustStore; 2] = [
    TrustStore {
        program: "update-ca-trust",
        afresh: &[],
        anchors: &[
            "/etc/pki/ca-trust/source/anchors",
            "/etc/pki/ca-trust/source/blocklist",
            "/usr/share/pki/ca-trust-source/anchors",
        ],
        bundle: "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    },
    TrustStore {
        program: "update-ca-certificates",
        afresh: &["--fresh"],
        anchors: &["/etc/pki/trust/anchors", "/usr/local/share/ca-certificates"],
        bundle: "/etc/ssl/certs/ca-certificates.crt",
    },
];

impl TrustStore {
    pub fn is_anchor(&self, path: &str) -> bool {
        let is_the_directory = self.anchors.contains(&path);

        !is_the_directory && paths::within_any(path, self.anchors)
    }
}
