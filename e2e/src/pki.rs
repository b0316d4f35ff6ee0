//! A throw-away certificate authority.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{Run, Sandbox, tools};

#[derive(Clone, Debug)]
pub struct KeyPair {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

pub struct Authority(pub KeyPair);

impl Authority {
    pub fn new(sandbox: &Sandbox, name: &str) -> Result<Self> {
        let (pair, mut openssl) = request(
            &sandbox.subdir(&format!("pki/{name}"))?.join("ca"),
            &format!("/CN={name}"),
        );
        openssl
            .args([
                "-addext",
                "basicConstraints=critical,CA:TRUE",
                "-addext",
                "keyUsage=keyCertSign",
            ])
            .run()?;
        Ok(Self(pair))
    }

    /// A certificate for clients and servers alike. `subject` is like `/O=group/CN=user`, and
    /// `alternatives` like `IP:127.0.0.1,DNS:localhost` or empty.
    pub fn issue(&self, name: &str, subject: &str, alternatives: &str) -> Result<KeyPair> {
        let (pair, mut openssl) = request(&self.0.key.with_file_name(name), subject);
        openssl
            .arg("-CA")
            .arg(&self.0.certificate)
            .arg("-CAkey")
            .arg(&self.0.key);
        openssl.args([
            "-addext",
            "basicConstraints=CA:FALSE",
            "-addext",
            "extendedKeyUsage=serverAuth,clientAuth",
        ]);
        if !alternatives.is_empty() {
            openssl.args(["-addext", &format!("subjectAltName={alternatives}")]);
        }
        openssl.run()?;
        Ok(pair)
    }
}

fn request(stem: &Path, subject: &str) -> (KeyPair, Command) {
    let pair = KeyPair {
        certificate: stem.with_added_extension("crt"),
        key: stem.with_added_extension("key"),
    };
    let mut openssl = tools::command("openssl");
    // The system's configuration would add extensions of its own.
    openssl.args([
        "req",
        "-config",
        "/dev/null",
        "-x509",
        "-days",
        "365",
        "-subj",
        subject,
    ]);
    openssl.args([
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-noenc",
    ]);
    openssl
        .arg("-out")
        .arg(&pair.certificate)
        .arg("-keyout")
        .arg(&pair.key);
    (pair, openssl)
}
