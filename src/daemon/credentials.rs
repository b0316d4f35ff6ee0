//! What a node needs from the cluster before it may download an image.

use anyhow::{Context, Result, ensure};

use crate::api::node::{Goal, Order};
use crate::cluster::Cluster;
use crate::cluster::sealing::{self, NodeKey};
use crate::config::secrets::Secrets;
use crate::host::backend::Refused;
use crate::host::root::Meta;
use crate::host::{Host, STATE};
use crate::registry::access::Access;
use crate::registry::signing::{Untrusted, Verifier};
use crate::registry::{Registry, logged_progress};

/// The way to the registry, once the goal has passed the checks of origin and signature.
/// The settings are read each time, so that rotated keys and logins need no restart.
pub async fn access(cluster: &Cluster, host: &Host, goal: &Goal) -> Result<Access> {
    let settings = cluster.settings().await?;
    let access = cluster
        .access(&settings, &[&settings.registry.pull_secret])
        .await?;
    let Goal::Image(image) = goal else {
        return Ok(access);
    };
    ensure!(
        settings.registry.accepts(image.repository()),
        Refused(format!(
            "{} is not one of laminate's repositories; add it to the setting registry.trusted",
            image.repository()
        ))
    );
    if let Some(verifier) = Verifier::new(&settings.signing.public_keys)? {
        let registry = Registry::new(
            Access {
                credentials: host.logins(&access.credentials)?,
                ..access.clone()
            },
            logged_progress(),
        );
        let verified = verifier.verify(&registry, image).await;
        verified.map_err(|error| {
            if error.is::<Untrusted>() {
                Refused(error.to_string()).into()
            } else {
                error
            }
        })?;
    }
    Ok(access)
}

pub async fn secrets(cluster: &Cluster, order: &Order, key: &NodeKey) -> Result<Secrets> {
    match &order.secrets {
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
    host.write(&path, &key.to_bytes()[..], Meta::root(0o600))
        .map(|()| key)
}
