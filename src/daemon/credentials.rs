//! What a node needs from the cluster before it may download an image: logins, and the secrets.
//!
//! An image's origin and signature are checked here too, so that nothing unchecked is pulled.

use anyhow::{Context, Result, ensure};

use crate::api::node::{Goal, Grant};
use crate::api::reference::ImageRef;
use crate::api::settings::Settings;
use crate::cluster::Cluster;
use crate::cluster::sealing::{self, NodeKey};
use crate::config::secrets::Secrets;
use crate::host::backend::Refused;
use crate::host::root::Meta;
use crate::host::{Host, STATE};
use crate::registry::access::Access;
use crate::registry::signing::{Untrusted, Verifier};

/// The way to the registry, once the goal has passed the checks of origin and signature.
/// The settings are read each time, so that rotated keys and logins need no restart.
pub async fn access(cluster: &Cluster, host: &Host, goal: &Goal) -> Result<Access> {
    let settings = cluster.settings().await?;
    let access = cluster
        .access(&settings, &[&settings.registry.pull_secret])
        .await?;

    if let Goal::Image(image) = goal {
        check_origin(&settings, image)?;
        check_signature(host, &settings, &access, image).await?;
    }
    Ok(access)
}

pub async fn secrets(cluster: &Cluster, grant: Option<&Grant>, key: &NodeKey) -> Result<Secrets> {
    match grant {
        Some(grant) => sealing::fetch(cluster, grant, key).await,
        None => Ok(Secrets::new()),
    }
}

/// The key that grants are made for. It is made once, and never leaves the host.
pub fn node_key(host: &Host) -> Result<NodeKey> {
    let path = format!("{STATE}/node-key.v1");
    if let Some(bytes) = host.root.read(&path)? {
        return NodeKey::from_bytes(&bytes)
            .with_context(|| format!("{path}; delete it, and a new one is made"));
    }

    let key = NodeKey::generate()?;
    host.make_state_directory()?;
    host.write(&path, &key.to_bytes()[..], Meta::root(0o600))?;

    Ok(key)
}

fn check_origin(settings: &Settings, image: &ImageRef) -> Result<()> {
    let repository = image.repository();
    let refusal = format!(
        "{repository} is not one of laminate's repositories; add it to the setting registry.trusted"
    );

    ensure!(settings.registry.accepts(repository), Refused(refusal));
    Ok(())
}

async fn check_signature(
    host: &Host,
    settings: &Settings,
    access: &Access,
    image: &ImageRef,
) -> Result<()> {
    let Some(verifier) = Verifier::new(&settings.signing.public_keys)? else {
        return Ok(());
    };

    match verifier.verify(&host.registry(access)?, image).await {
        Err(error) if error.is::<Untrusted>() => Err(Refused(error.to_string()).into()),
        verified => verified,
    }
}
