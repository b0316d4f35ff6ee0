//! All that is needed to reach registries.
//!
//! An [`Access`] comes from a person's flags and files, here, or from the cluster's settings, in
//! `cluster::registry`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::credentials::Credentials;
use super::mirrors::Mirrors;
use crate::api::image_name::Name;

#[derive(Clone, Default, PartialEq)]
pub struct Access {
    pub credentials: Credentials,
    /// PEM certificates to trust, besides the system's.
    pub authorities: Vec<String>,
    /// Hosts that may be plain HTTP, besides those on loopback.
    pub insecure: Vec<String>,
    pub mirrors: Mirrors,
    /// `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`. With none, the environment's are used.
    pub proxy: std::collections::BTreeMap<String, String>,
    /// Beneath this, even a read asks for the right to push. Quay answers any other token with 401
    /// until the repository exists.
    pub pushes_to: Option<String>,
    /// A repository to read a digest from when its own has lost it.
    pub copies: Option<Name>,
}

impl Access {
    /// Where there may be a copy of this manifest or blob.
    pub fn copy_of(&self, name: &Name) -> Option<Name> {
        let copies = self.copies.as_ref()?;
        let copy = copies.at(&name.reference);

        (name.is_pinned() && copy != *name).then_some(copy)
    }
}

/// For commands that a person runs. Without flags, podman's and docker's files are used.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Registry options")]
pub struct AccessArgs {
    /// A docker or podman auth file
    #[arg(long, value_name = "FILE", env = "REGISTRY_AUTH_FILE")]
    pub authfile: Option<PathBuf>,
    /// PEM certificates to trust, besides the system's
    #[arg(long, value_name = "FILE")]
    pub ca_file: Vec<PathBuf>,
    /// A registry that may be plain HTTP, besides those on loopback
    #[arg(long, value_name = "HOST")]
    pub insecure_registry: Vec<String>,
    /// A registries.conf that names mirrors
    #[arg(long, value_name = "FILE", env = "CONTAINERS_REGISTRIES_CONF")]
    pub registries_conf: Option<PathBuf>,
}

impl AccessArgs {
    /// Adds these settings to `access`, whose own credentials and mirrors come first.
    pub fn add_to(&self, access: &mut Access) -> Result<()> {
        for path in given_or(&self.authfile, usual_auth_files()) {
            let text = read(&path)?;
            let credentials =
                Credentials::parse(text.as_bytes()).with_context(|| path.display().to_string())?;
            access.credentials.fall_back_on(credentials.with_helpers());
        }

        if let Some(path) = given_or(&self.registries_conf, usual_registries_confs()).first() {
            let text = read(path)?;
            let mirrors = Mirrors::parse(&text).with_context(|| path.display().to_string())?;
            access.mirrors.extend(mirrors);
        }

        let authorities: Result<Vec<String>> = self.ca_file.iter().map(|path| read(path)).collect();
        access.authorities.extend(authorities?);
        access.insecure.extend_from_slice(&self.insecure_registry);
        Ok(())
    }
}

fn usual_auth_files() -> [Option<PathBuf>; 3] {
    let podman_session = beneath("XDG_RUNTIME_DIR", "containers/auth.json");
    let podman = beneath("XDG_CONFIG_HOME", "containers/auth.json")
        .or_else(|| beneath("HOME", ".config/containers/auth.json"));
    let docker =
        beneath("DOCKER_CONFIG", "config.json").or_else(|| beneath("HOME", ".docker/config.json"));

    [podman_session, podman, docker]
}

fn usual_registries_confs() -> [Option<PathBuf>; 2] {
    [
        beneath("HOME", ".config/containers/registries.conf"),
        Some("/etc/containers/registries.conf".into()),
    ]
}

/// A path in the directory that an environment variable names.
fn beneath(variable: &str, path: &str) -> Option<PathBuf> {
    let directory = std::env::var_os(variable)?;
    Some(PathBuf::from(directory).join(path))
}

/// The file that a flag names, or else those of the usual ones that exist.
fn given_or(
    given: &Option<PathBuf>,
    usual: impl IntoIterator<Item = Option<PathBuf>>,
) -> Vec<PathBuf> {
    match given {
        Some(path) => vec![path.clone()],
        None => usual
            .into_iter()
            .flatten()
            .filter(|path| path.is_file())
            .collect(),
    }
}

fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))
}
