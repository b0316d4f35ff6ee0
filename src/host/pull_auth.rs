//! Lends the host a registry login for the length of a pull.
//!
//! rpm-ostree and bootc read only the first auth file that exists, so ours must repeat the host's own.

use anyhow::{Context, Result};

use super::Host;
use super::root::{Found, Meta, UNLABELLED};
use crate::config::registries_conf;
use crate::registry::access::Access;
use crate::registry::credentials::Credentials;

const PLAIN_HTTP: &str = "/etc/containers/registries.conf.d/laminate-pull.conf";
const LENT: &str = "/run/ostree/auth.json";
const HOSTS_OWN: [&str; 3] = [LENT, "/etc/ostree/auth.json", "/usr/lib/ostree/auth.json"];
/// Exists while [`LENT`] is ours, with what was there before, or empty.
const SAVED: &str = "/run/laminate/auth.json.saved";

impl Host {
    /// `ours`, and then what the host has.
    pub fn logins(&self, ours: &Credentials) -> Result<Credentials> {
        self.take_back_login()?;
        let mut merged = ours.clone();
        for path in HOSTS_OWN {
            // Often a link to the kubelet's file.
            let link_at =
                |path: &str| std::fs::read_link(self.root.join(path)).ok().map(|target| target.display().to_string());
            if let Some(bytes) = self.root.read(&crate::config::paths::resolve(path, true, link_at)?)? {
                merged.fall_back_on(Credentials::parse(&bytes).with_context(|| format!("the host's {path}"))?);
                break;
            }
        }
        Ok(merged)
    }

    /// Also lets the host reach the registries that may be plain HTTP.
    pub fn with_access<T>(&self, access: &Access, pull: impl FnOnce() -> Result<T>) -> Result<T> {
        if !access.insecure.is_empty() {
            self.write(PLAIN_HTTP, registries_conf::write(&[], &access.insecure).as_bytes(), Meta::root(0o644))?;
        }
        let pulled = self.with_login(&access.credentials, pull);
        self.root.remove(PLAIN_HTTP).and(pulled)
    }

    fn with_login<T>(&self, ours: &Credentials, pull: impl FnOnce() -> Result<T>) -> Result<T> {
        if ours.is_empty() {
            return pull();
        }
        let merged = self.logins(ours)?.to_json();
        self.copy(LENT, SAVED)?;
        let pulled = self.write(LENT, merged.as_bytes(), Meta::root(0o600)).and_then(|()| pull());
        self.take_back_login().and(pulled)
    }

    /// Takes back what a daemon that was killed in mid-pull had lent.
    pub fn end_pull(&self) -> Result<()> {
        self.take_back_login()?;
        self.root.remove(PLAIN_HTTP).map(drop)
    }

    fn take_back_login(&self) -> Result<()> {
        match self.root.find(SAVED)? {
            None => return Ok(()),
            Some(Found::File(file, _)) if file.metadata()?.len() == 0 => drop(self.root.remove(LENT)?),
            Some(_) => self.copy(SAVED, LENT)?,
        }
        self.root.remove(SAVED).map(drop)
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
        let directory = tempfile::tempdir().unwrap();
        let host = Host::open(directory.path(), false).unwrap();
        let file = |registry: &str| format!(r#"{{"auths": {{"{registry}": {{"username": "u", "password": "p"}}}}}}"#);
        host.write("/etc/ostree/auth.json", file("theirs.example").as_bytes(), Meta::root(0o600)).unwrap();
        let ours = Credentials::parse(file("ours.example").as_bytes()).unwrap();
        let during = host.with_login(&ours, || host.root.text(LENT)).unwrap().unwrap();
        assert!(during.contains("ours.example") && during.contains("theirs.example"));
        assert_eq!(host.root.text(LENT).unwrap(), None);
        host.root.link(LENT, "/etc/ostree/auth.json", Meta::root(0o777), UNLABELLED).unwrap();
        host.with_login(&ours, || Ok(())).unwrap();
        assert!(host.root.join(LENT).is_symlink());
    }
}
