//! Keeping the host's CA bundle in step with its anchors.
//!
//! The bundle is compiled into `/etc`, where ostree then treats it as a local change. So it is
//! compiled again when the anchors change, and when a new image brings other public CAs.

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::Host;
use super::root::{Found, Meta};
use crate::config::trust::{STORES, TrustStore};

/// What the bundle was compiled from. It is in `/etc`, so that each deployment has its own.
const STAMP: &str = "/etc/.laminate-trust";

impl Host {
    /// Does nothing where the bundle is current, or there never was an anchor.
    pub fn refresh_trust(&self) -> Result<()> {
        let Some((stores, stamp)) = self.stale_trust()? else {
            return Ok(());
        };

        for store in stores {
            tracing::info!("running {}", store.program);
            self.run(store.program, store.afresh)?;
        }

        self.stamp_trust(stamp)
    }

    pub fn forget_trust(&self) -> Result<()> {
        self.stamp_trust(None)
    }

    /// The stores to compile, and the stamp to leave afterwards.
    fn stale_trust(&self) -> Result<Option<(Vec<&'static TrustStore>, Option<String>)>> {
        let stores: Vec<&TrustStore> = STORES
            .iter()
            .filter(|store| self.has_program(store.program))
            .collect();

        let mut sources = Vec::new();
        for directory in stores.iter().flat_map(|store| store.anchors) {
            self.list_files(&self.root.resolve(directory)?, &mut sources)?;
        }

        let mut stamp = None;
        if !sources.is_empty() {
            sources.extend(stores.iter().map(|store| format!("/usr{}", store.bundle)));
            stamp = Some(self.hash_files(&sources)?);
        }

        if stamp == self.root.text(STAMP)? {
            return Ok(None);
        }
        Ok(Some((stores, stamp)))
    }

    fn stamp_trust(&self, stamp: Option<String>) -> Result<()> {
        match stamp {
            Some(stamp) => self.write(STAMP, stamp.as_bytes(), Meta::root(0o644)),
            None => self.root.remove(STAMP).map(drop),
        }
    }

    fn list_files(&self, directory: &str, files: &mut Vec<String>) -> Result<()> {
        let mut names = self.root.list(directory)?;
        names.sort();

        for path in names.iter().map(|name| format!("{directory}/{name}")) {
            match self.root.find(&path)? {
                Some(Found::Directory(_)) => self.list_files(&path, files)?,
                _ => files.push(path),
            }
        }

        Ok(())
    }

    fn hash_files(&self, paths: &[String]) -> Result<String> {
        let mut hasher = Sha256::new();
        for path in paths {
            let contents = self.root.read(&self.root.resolve(path)?)?;
            hasher.update(path);
            hasher.update(contents.unwrap_or_default());
        }

        Ok(hex::encode(hasher.finalize()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANCHOR: &str = "/etc/pki/ca-trust/source/anchors/site.crt";
    const IMAGES_BUNDLE: &str = "/usr/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";

    #[test]
    fn the_bundle_is_compiled_once_for_each_change_of_an_anchor_or_of_the_images_own() {
        let (_directory, host) =
            Host::temporary(&[("/usr/bin/update-ca-trust", ""), (IMAGES_BUNDLE, "2025")]);
        let write = |path, text: &str| {
            host.write(path, text.as_bytes(), Meta::root(0o644))
                .unwrap()
        };
        let is_compiled_once = || {
            let (stores, stamp) = host.stale_trust().unwrap().expect("it is stale");
            let programs: Vec<_> = stores.iter().map(|store| store.program).collect();
            host.stamp_trust(stamp).unwrap();
            assert_eq!(programs, ["update-ca-trust"]);
            assert!(host.stale_trust().unwrap().is_none());
        };
        assert!(host.stale_trust().unwrap().is_none());

        for (path, text) in [(ANCHOR, "one"), (ANCHOR, "two"), (IMAGES_BUNDLE, "2026")] {
            write(path, text);
            is_compiled_once();
        }

        host.root.remove(ANCHOR).unwrap();
        is_compiled_once();
        assert_eq!(host.root.text(STAMP).unwrap(), None);
    }
}
