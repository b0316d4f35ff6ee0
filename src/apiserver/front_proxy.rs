//! Who is asking. Only kube-apiserver, known by its client certificate, may say.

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
        let made = rcgen::generate_simple_self_signed([name.to_owned()])?;
        Ok(Self {
            pem: made.cert.pem(),
            certificate: made.cert.der().clone(),
            key: made.signing_key.serialize_der(),
        })
    }
}

impl FrontProxy {
    pub async fn read(cluster: &Cluster, identity: &Identity) -> Result<Self> {
        let config_maps: Api<ConfigMap> = Api::namespaced(cluster.client.clone(), "kube-system");
        let data = config_maps
            .get("extension-apiserver-authentication")
            .await
            .context("reading the front proxy's CA")?
            .data
            .unwrap_or_default();
        let authority = data.get("requestheader-client-ca-file").context(
            "kube-apiserver has no --requestheader-client-ca-file, so it cannot aggregate APIs",
        )?;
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
        let tls = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![identity.certificate.clone()], key)?;
        let list = |name: &str| {
            let text = data
                .get(&format!("requestheader-{name}"))
                .map_or("[]", String::as_str);
            serde_json::from_str::<Option<Vec<String>>>(text)
                .map(Option::unwrap_or_default)
                .with_context(|| format!("reading requestheader-{name}"))
        };
        Ok(Self {
            tls: Arc::new(tls),
            allowed_names: list("allowed-names")?,
            user_headers: list("username-headers")?,
            group_headers: list("group-headers")?,
            extra_prefixes: list("extra-headers-prefix")?,
        })
    }

    /// `certificate` has passed the TLS handshake, and so is the CA's.
    pub fn is_allowed(&self, certificate: &CertificateDer<'_>) -> bool {
        let Ok((_, parsed)) = x509_parser::parse_x509_certificate(certificate) else {
            return false;
        };
        let name = parsed
            .subject()
            .iter_common_name()
            .last()
            .and_then(|name| name.as_str().ok());
        self.allowed_names.is_empty()
            || self
                .allowed_names
                .iter()
                .any(|allowed| Some(allowed.as_str()) == name)
    }

    pub fn user(&self, headers: &HeaderMap) -> Option<User> {
        let values = |name: &str| {
            headers
                .get_all(name)
                .iter()
                .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
                .collect::<Vec<_>>()
        };
        let extra = headers.keys().filter_map(|name| {
            let key = self
                .extra_prefixes
                .iter()
                .find_map(|prefix| name.as_str().strip_prefix(&prefix.to_lowercase()))?;
            Some((
                percent_encoding::percent_decode_str(key)
                    .decode_utf8_lossy()
                    .into_owned(),
                values(name.as_str()),
            ))
        });
        Some(User {
            name: self
                .user_headers
                .iter()
                .flat_map(|name| values(name))
                .find(|name| !name.is_empty())?,
            groups: self
                .group_headers
                .iter()
                .flat_map(|name| values(name))
                .collect(),
            extra: extra.collect(),
        })
    }
}
