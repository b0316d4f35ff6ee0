//! How the daemon's pod finds the API server on a node with no pod network.
//!
//! A pod is given the address of the Service `kubernetes`, which only kube-proxy or a network
//! plugin makes work. The kubelet's own address needs neither, so that is tried first. Either way
//! the daemon uses its own token, and trusts only the cluster's CA.

use std::time::Duration;

use anyhow::Result;
use http::Uri;
use kube::Config;
use kube::config::Kubeconfig;

use crate::cluster::{Cluster, ClusterArgs};
use crate::host::Host;

/// Of kubeadm, most other installers, OpenShift, k3s, RKE2, k0s and MicroShift.
const KUBELET_KUBECONFIGS: [&str; 7] = [
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/etc/kubernetes/kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/k0s/kubelet.conf",
    "/var/lib/microshift/resources/kubelet/kubeconfig",
];
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

/// In a pod, waits until one of the addresses answers.
pub async fn connect(args: &ClusterArgs, host: &Host) -> Result<Cluster> {
    let config = args.config().await?;
    let is_pod = Config::incluster().is_ok_and(|pod| pod.cluster_url == config.cluster_url);
    let kubelets = kubelet_addresses(host);
    if !is_pod || kubelets.is_empty() {
        return args.connect_with(config);
    }

    loop {
        for address in kubelets.iter().chain([&config.cluster_url]) {
            let mut config = config.clone();
            config.cluster_url = address.clone();
            let cluster = args.connect_with(config)?;

            match tokio::time::timeout(ANSWER_TIMEOUT, cluster.client.apiserver_version()).await {
                Ok(Ok(_)) => {
                    tracing::info!("reached the API server at {address}");
                    return Ok(cluster);
                }
                Ok(Err(error)) => tracing::warn!("reaching the API server at {address}: {error}"),
                Err(_) => tracing::warn!("the API server at {address} does not answer"),
            }
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// Only those with TLS, since the token goes there.
fn kubelet_addresses(host: &Host) -> Vec<Uri> {
    let address = |path: &str| {
        let text = host.root.text(&host.root.resolve(path).ok()?).ok()??;
        let cluster = Kubeconfig::from_yaml(&text)
            .ok()?
            .clusters
            .into_iter()
            .next()?
            .cluster?;
        cluster
            .server
            .filter(|server| server.starts_with("https://"))?
            .parse()
            .ok()
    };

    KUBELET_KUBECONFIGS
        .into_iter()
        .filter_map(address)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kubelets_server_is_used_only_over_tls() {
        let kubeconfig =
            |server: &str| format!("clusters:\n- name: local\n  cluster: {{server: '{server}'}}\n");
        let (_directory, host) = Host::temporary(&[
            (
                "/etc/kubernetes/kubelet.conf",
                &kubeconfig("http://127.0.0.1:8080"),
            ),
            ("/var/lib/kubelet/kubeconfig", "not: [yaml"),
            (
                "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
                &kubeconfig("https://127.0.0.1:6444"),
            ),
        ]);

        assert_eq!(kubelet_addresses(&host), ["https://127.0.0.1:6444"]);
    }
}
