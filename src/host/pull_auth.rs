//! Lends the host a registry login for the length of a pull.
//!
//! rpm-ostree and bootc read only the first auth file that exists, so ours must repeat the host's
//! own.

use anyhow::{Context, Result};

use super::Host;
use super::root::{Found, Meta, UNLABELLED};
use crate::registry::access::Access;
use crate::registry::credentials::Credentials;
use crate::registry::{Registry, logged_progress};

const LENT: &str = "/run/ostree/auth.json";
const HOSTS_OWN: [&str; 3] = [LENT, "/etc/ostree/auth.json", "/usr/lib/ostree/auth.json"];
/// Exists while [`LENT`] is ours, with what was there before, or empty.
const SAVED: &str = "/run/laminate/auth.json.saved";

impl Host {
    /// laminate's own client, with the host's logins too.
    pub fn registry(&self, access: &Access) -> Result<Registry> {
        let access = Access {
            credentials: self.logins(&access.credentials)?,
            ..access.clone()
        };

        Ok(Registry::new(access, logged_progress()))
    }

    /// `ours`, and then what the host has.
    fn logins(&self, ours: &Credentials) -> Result<Credentials> {
        let mut merged = ours.clone();
        for path in HOSTS_OWN {
            // Often a link to the kubelet's file.
            let target = self.root.resolve(path)?;
            if let Some(bytes) = self.root.read(&target)? {
                let hosts_own =
                    Credentials::parse(&bytes).with_context(|| format!("the host's {path}"))?;
                merged.fall_back_on(hosts_own);
                break;
            }
        }

        Ok(merged)
    }

    pub(super) fn with_login<T>(
        &self,
        ours: &Credentials,
        pull: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if ours.is_empty() {
            return pull();
        }

        self.take_back_login()?;
        let merged = self.logins(ours)?.to_json();
        self.copy(LENT, SAVED)?;

        let written = self.write(LENT, merged.as_bytes(), Meta::root(0o600));
        let pulled = written.and_then(|()| pull());

        self.take_back_login()?;
        pulled
    }

    pub(super) fn take_back_login(&self) -> Result<()> {
        match self.root.find(SAVED)? {
            None => return Ok(()),
            Some(Found::File(file, _)) if file.metadata()?.len() == 0 => {
                self.root.remove(LENT)?;
            }
            Some(_) => self.copy(SAVED, LENT)?,
        }

        self.root.remove(SAVED)?;
        Ok(())
    }

    /// A link stays a link, and nothing becomes an empty file.
    fn copy(&self, from: &str, to: &str) -> Result<()> {
        match self.root.find(from)? {
            Some(Found::Link(target, meta)) => self.root.link(to, &target, meta, UNLABELLED),
            Some(Found::File(file, meta)) => self.write(to, file, meta),
            _ => self.write(to, std::io::empty(), Meta::root(0o600)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_logins_stay_visible_and_ours_does_not_outlast_the_pull() {
        let (_directory, host) = Host::temporary(&[]);
        let file = |registry: &str| {
            format!(r#"{{"auths": {{"{registry}": {{"username": "u", "password": "p"}}}}}}"#)
        };
        let theirs = file("theirs.example");
        host.write(
            "/etc/ostree/auth.json",
            theirs.as_bytes(),
            Meta::root(0o600),
        )
        .unwrap();
        let ours = Credentials::parse(file("ours.example").as_bytes()).unwrap();

        let during = host.with_login(&ours, || host.root.text(LENT)).unwrap();
        let during = during.unwrap();
        assert!(during.contains("ours.example"));
        assert!(during.contains("theirs.example"));
        assert_eq!(host.root.text(LENT).unwrap(), None);

        host.root
            .link(LENT, "/etc/ostree/auth.json", Meta::root(0o777), UNLABELLED)
            .unwrap();
        host.with_login(&ours, || Ok(())).unwrap();
        assert!(host.root.join(LENT).is_symlink());
    }
}
