//! A throw-away certificate authority, made with the `openssl` command.
//!
//! The control plane has one for its servers and users, and a test makes another to give a
//! registry TLS.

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
        let dir = sandbox.subdir(&format!("pki/{name}"))?;
        let pair = KeyPair::at(&dir.join("ca"));

        let mut openssl = pair.request(&format!("/CN={name}"));
        openssl.args(["-addext", "basicConstraints=critical,CA:TRUE"]);
        openssl.args(["-addext", "keyUsage=keyCertSign"]);
        openssl.run()?;

        Ok(Self(pair))
    }

    /// A certificate for clients and servers alike. `subject` is like `/O=group/CN=user`, and
    /// `alternatives` like `IP:127.0.0.1,DNS:localhost` or empty.
    pub fn issue(&self, name: &str, subject: &str, alternatives: &str) -> Result<KeyPair> {
        let Self(own) = self;
        let pair = KeyPair::at(&own.key.with_file_name(name));

        let mut openssl = pair.request(subject);
        openssl.arg("-CA").arg(&own.certificate);
        openssl.arg("-CAkey").arg(&own.key);
        openssl.args(["-addext", "basicConstraints=CA:FALSE"]);
        openssl.args(["-addext", "extendedKeyUsage=serverAuth,clientAuth"]);
        if !alternatives.is_empty() {
            openssl.args(["-addext", &format!("subjectAltName={alternatives}")]);
        }
        openssl.run()?;

        Ok(pair)
    }
}

impl KeyPair {
    fn at(stem: &Path) -> Self {
        Self {
            certificate: stem.with_added_extension("crt"),
            key: stem.with_added_extension("key"),
        }
    }

    /// The command that makes both files.
    fn request(&self, subject: &str) -> Command {
        let mut openssl = tools::command("openssl");

        // The system's configuration would add extensions of its own.
        openssl.args(["req", "-config", "/dev/null"]);
        openssl.args(["-x509", "-days", "365", "-subj", subject]);
        openssl.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]);
        openssl.arg("-noenc");
        openssl.arg("-out").arg(&self.certificate);
        openssl.arg("-keyout").arg(&self.key);

        openssl
    }
}
