//! Who is asking. kube-apiserver authenticates each client, and passes the request on with the
//! user in its headers. Only kube-apiserver, known by its client certificate, may say so.
//!
//! The CA of that certificate and the names of the headers come from a ConfigMap in `kube-system`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use http::HeaderMap;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::cluster::Cluster;

/// This process's serving certificate. The key is never stored.
pub struct Identity {
    pub pem: String,
    certificate: CertificateDer<'static>,
    key: Vec<u8>,
}

/// How to know kube-apiserver, and where in its requests to find the user.
pub struct FrontProxy {
    pub tls: Arc<ServerConfig>,
    /// With none, any name under the CA will do.
    allowed_names: Vec<String>,
    user_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

pub struct User {
    pub name: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl Identity {
    pub fn generate(name: &str) -> Result<Self> {
        let generated = rcgen::generate_simple_self_signed([name.to_owned()])?;
        Ok(Self {
            pem: generated.cert.pem(),
            certificate: generated.cert.der().clone(),
            key: generated.signing_key.serialize_der(),
        })
    }
}

impl FrontProxy {
    pub async fn read(cluster: &Cluster, identity: &Identity) -> Result<Self> {
        let config_maps: Api<ConfigMap> = Api::namespaced(cluster.client.clone(), "kube-system");
        let config_map = config_maps
            .get("extension-apiserver-authentication")
            .await
            .context("reading the front proxy's CA")?;
        let data = config_map.data.unwrap_or_default();

        let authority = data.get("requestheader-client-ca-file").context(
            "kube-apiserver has no --requestheader-client-ca-file, so it cannot aggregate APIs",
        )?;

        Ok(Self {
            tls: Arc::new(tls_config(authority, identity)?),
            allowed_names: read_list(&data, "requestheader-allowed-names")?,
            user_headers: read_list(&data, "requestheader-username-headers")?,
            group_headers: read_list(&data, "requestheader-group-headers")?,
            extra_prefixes: read_list(&data, "requestheader-extra-headers-prefix")?,
        })
    }

    /// `certificate` has passed the TLS handshake, and so is the CA's.
    pub fn is_allowed(&self, certificate: &CertificateDer<'_>) -> bool {
        let Ok((_, parsed)) = x509_parser::parse_x509_certificate(certificate) else {
            return false;
        };
        if self.allowed_names.is_empty() {
            return true;
        }

        let common_name = parsed.subject().iter_common_name().last();
        let Some(name) = common_name.and_then(|name| name.as_str().ok()) else {
            return false;
        };
        self.allowed_names.iter().any(|allowed| allowed == name)
    }

    /// `None` if the headers name nobody.
    pub fn user(&self, headers: &HeaderMap) -> Option<User> {
        let name = self
            .user_headers
            .iter()
            .flat_map(|header| header_values(headers, header))
            .find(|name| !name.is_empty())?;

        let groups = self
            .group_headers
            .iter()
            .flat_map(|header| header_values(headers, header))
            .collect();

        let mut extra = BTreeMap::new();
        for header in headers.keys() {
            if let Some(key) = self.extra_key(header.as_str()) {
                extra.insert(key, header_values(headers, header.as_str()));
            }
        }

        Some(User {
            name,
            groups,
            extra,
        })
    }

    /// The key of the user's extra that a header carries, percent-encoded, after its prefix.
    fn extra_key(&self, header: &str) -> Option<String> {
        let encoded = self
            .extra_prefixes
            .iter()
            .find_map(|prefix| header.strip_prefix(&prefix.to_lowercase()))?;

        let key = percent_encoding::percent_decode_str(encoded);
        Some(key.decode_utf8_lossy().into_owned())
    }
}

/// Serves as `identity`, and verifies a client's certificate against `authority`, which is PEM.
fn tls_config(authority: &str, identity: &Identity) -> Result<ServerConfig> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(authority.as_bytes()) {
        roots.add(certificate?)?;
    }

    // A client without a certificate gets as far as a 401.
    let provider = Arc::new(tokio_rustls::rustls::crypto::aws_lc_rs::default_provider());
    let verifier =
        WebPkiClientVerifier::builder_with_provider(Arc::new(roots), Arc::clone(&provider))
            .allow_unauthenticated()
            .build()?;

    let key = PrivatePkcs8KeyDer::from(identity.key.clone()).into();
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![identity.certificate.clone()], key)?;
    Ok(config)
}

/// A JSON list of strings in the ConfigMap, which may be null or absent.
fn read_list(data: &BTreeMap<String, String>, key: &str) -> Result<Vec<String>> {
    let Some(text) = data.get(key) else {
        return Ok(Vec::new());
    };

    let list: Option<Vec<String>> =
        serde_json::from_str(text).with_context(|| format!("reading {key}"))?;
    Ok(list.unwrap_or_default())
}

fn header_values(headers: &HeaderMap, header: &str) -> Vec<String> {
    let values = headers.get_all(header).iter();
    values
        .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
        .collect()
}
