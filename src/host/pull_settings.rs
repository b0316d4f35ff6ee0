//! Lends the host the controller's CAs, mirrors and proxy for the length of a pull.
//!
//! rpm-ostree and bootc pull with the host's own settings, and a MachineConfig cannot supply those,
//! since it is inside the image. `pull_auth` does the same for logins.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::Host;
use super::root::Meta;
use crate::api::reference::ImageRef;
use crate::config::registries_conf;
use crate::registry::access::Access;

const REGISTRIES: &str = "/etc/containers/registries.conf.d/laminate-pull.conf";
/// It has a directory for each registry.
const CERTIFICATES: &str = "/etc/containers/certs.d";
const CERTIFICATE: &str = "laminate-pull.crt";
const PROXY_DROP_IN: &str = "/run/systemd/system/rpm-ostreed.service.d/laminate-proxy.conf";
/// Apart from the drop-in, since anyone may read a unit's settings and a proxy may have a password.
const PROXY_VARIABLES: &str = "/run/systemd/system/rpm-ostreed.service.d/laminate-proxy.env";

impl Host {
    pub fn with_access<T>(
        &self,
        access: &Access,
        image: &ImageRef,
        pull: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let pulled = self
            .lend(access, image)
            .and_then(|()| self.with_login(&access.credentials, pull));

        self.end_pull()?;
        pulled
    }

    /// rpm-ostree pulls in its daemon, which reads its environment only when it starts.
    pub fn lend_proxy_to_rpm_ostree(&self, proxy: &BTreeMap<String, String>) -> Result<()> {
        if proxy.is_empty() {
            return Ok(());
        }

        self.write(
            PROXY_VARIABLES,
            environment_file(proxy).as_bytes(),
            Meta::root(0o600),
        )?;

        let drop_in = format!("[Service]\nEnvironmentFile=-{PROXY_VARIABLES}\n");
        if self.root.text(PROXY_DROP_IN)?.as_ref() != Some(&drop_in) {
            self.write(PROXY_DROP_IN, drop_in.as_bytes(), Meta::root(0o644))?;
            self.systemctl(&["daemon-reload"])?;
        }

        self.systemctl(&["try-restart", "rpm-ostreed.service"])
    }

    /// Takes back all that was lent, also by a daemon that was killed in mid-pull.
    pub fn end_pull(&self) -> Result<()> {
        self.take_back_login()?;
        self.root.remove(PROXY_VARIABLES)?;

        let registries = self.root.list(CERTIFICATES)?;
        let certificates = registries
            .iter()
            .map(|registry| format!("{CERTIFICATES}/{registry}/{CERTIFICATE}"));
        for path in certificates.chain([REGISTRIES.to_owned()]) {
            if self.root.find(&path)?.is_some() {
                self.remove_own(&path)?;
            }
        }

        Ok(())
    }

    /// Only for the registries of this image, as the container runtime reads the same files.
    fn lend(&self, access: &Access, image: &ImageRef) -> Result<()> {
        let name = image.into();

        let rule = access.mirrors.rule_for(&name).cloned();
        if rule.is_some() || !access.insecure.is_empty() {
            let registries = registries_conf::write(rule.as_slice(), &access.insecure);
            self.write(REGISTRIES, registries.as_bytes(), Meta::root(0o644))?;
        }

        if !access.authorities.is_empty() {
            let authorities = access.authorities.join("\n");
            let sources = access.mirrors.sources(&name)?;
            let hosts: BTreeSet<String> = sources.into_iter().map(|source| source.host).collect();

            for host in hosts {
                let path = format!("{CERTIFICATES}/{host}/{CERTIFICATE}");
                self.write(&path, authorities.as_bytes(), Meta::root(0o644))?;
            }
        }

        Ok(())
    }
}

/// In systemd's syntax, where a backslash within double quotes keeps the next character as it is.
pub fn environment_file(variables: &BTreeMap<String, String>) -> String {
    let line = |(name, value): (&String, &String)| {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let value = value.replace('\\', "\\\\").replace('"', "\\\"");
        format!("{name}=\"{value}\"\n")
    };

    variables.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::mirrors::Mirrors;

    #[test]
    fn the_pull_has_the_ca_and_its_own_mirrors_and_the_host_keeps_neither() {
        let (_directory, host) =
            Host::temporary(&[("/etc/containers/certs.d/mirror.example/own.crt", "")]);
        let mirrors = "
            [[registry]]
            location = 'registry.example'
            mirror = [{location = 'mirror.example'}]

            [[registry]]
            location = 'other.example'
            blocked = true
        ";
        let access = Access {
            authorities: vec!["PEM".into()],
            mirrors: Mirrors::parse(mirrors).unwrap(),
            ..Access::default()
        };

        let pull = || {
            for registry in ["registry.example", "mirror.example"] {
                let path = format!("{CERTIFICATES}/{registry}/{CERTIFICATE}");
                assert_eq!(host.root.text(&path)?.unwrap(), "PEM");
            }
            host.root.text(REGISTRIES)
        };
        let lent = host
            .with_access(&access, &ImageRef::numbered(1), pull)
            .unwrap()
            .unwrap();

        assert!(lent.contains("mirror.example"), "{lent}");
        assert!(!lent.contains("other.example"), "{lent}");

        let list = |path: &str| host.root.list(path).unwrap();
        assert_eq!(list("/etc/containers"), ["certs.d"]);
        assert_eq!(list(CERTIFICATES), ["mirror.example"]);
        assert_eq!(list(&format!("{CERTIFICATES}/mirror.example")), ["own.crt"]);
    }

    #[test]
    fn a_proxys_password_stays_text() {
        let proxy = [(
            "HTTPS_PROXY".to_owned(),
            r#"http://u:a"b\@proxy"#.to_owned(),
        )]
        .into();

        assert_eq!(
            environment_file(&proxy),
            concat!(r#"HTTPS_PROXY="http://u:a\"b\\@proxy""#, "\n")
        );
    }
}
