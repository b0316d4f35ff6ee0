//! An image's packages as an SBOM, in the JSON of SPDX 2.3.
//!
//! One release of laminate gives one image the same bytes every time. So the document has the
//! image's own time of creation, and a namespace that is made of its contents.

use anyhow::Result;
use jiff::Timestamp;
use packageurl::PackageUrl;
use serde_json::{Value, json};

use super::{Installed, Manager, Package};
use crate::api::reference::ImageRef;
use crate::api::sha256_hex;
use crate::config::paths;
use crate::image::manifest::Image;

pub const MEDIA_TYPE: &str = "application/spdx+json";

const DOCUMENT_ID: &str = "SPDXRef-DOCUMENT";
const IMAGE_ID: &str = "SPDXRef-Image";
const NO_ASSERTION: &str = "NOASSERTION";
/// What `os-release` says to assume.
const DEFAULT_DISTRIBUTION: &str = "linux";

/// `image` is one platform's, and lies in `repository`.
pub fn document(repository: &str, image: &Image, installed: &Installed) -> Result<Value> {
    let reference = ImageRef::new(repository, &image.manifest.blob.digest)?;

    let mut elements = vec![image_element(&reference, image)?];
    let mut relationships = vec![relationship(DOCUMENT_ID, "DESCRIBES", IMAGE_ID)];

    let software = installed.packages.iter().filter(|it| !it.is_signing_key());
    for (index, package) in software.enumerate() {
        let id = format!("SPDXRef-Package-{index}");
        let url = package_url(package, installed)?;

        elements.push(element(&id, &package.name, &package.version, &url));
        relationships.push(relationship(IMAGE_ID, "CONTAINS", &id));
    }

    let mut document = json!({
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": DOCUMENT_ID,
        "name": reference,
        "creationInfo": {
            "created": created(image),
            "creators": [concat!("Tool: laminate-", env!("CARGO_PKG_VERSION"))],
        },
        "packages": elements,
        "relationships": relationships,
    });

    let hash = sha256_hex(document.to_string().as_bytes());
    document["documentNamespace"] = json!(format!("https://laminate.dev/spdx/{hash}"));
    Ok(document)
}

fn image_element(reference: &ImageRef, image: &Image) -> Result<Value> {
    let repository = reference.repository();
    let architecture = image.architecture();

    let mut url = PackageUrl::new("oci", paths::file_name(repository))?;
    url.with_version(reference.digest())?;
    qualify(&mut url, "arch", &architecture)?;
    qualify(&mut url, "repository_url", repository)?;

    let hex = reference.digest().trim_start_matches("sha256:");
    let mut element = element(IMAGE_ID, repository, reference.digest(), &url);
    element["primaryPackagePurpose"] = json!("CONTAINER");
    element["checksums"] = json!([{"algorithm": "SHA256", "checksumValue": hex}]);
    Ok(element)
}

fn element(id: &str, name: &str, version: &str, url: &PackageUrl<'_>) -> Value {
    json!({
        "SPDXID": id,
        "name": name,
        "versionInfo": version,
        "supplier": NO_ASSERTION,
        "downloadLocation": NO_ASSERTION,
        "filesAnalyzed": false,
        "externalRefs": [{
            "referenceCategory": "PACKAGE-MANAGER",
            "referenceType": "purl",
            "referenceLocator": url.to_string(),
        }],
    })
}

fn relationship(from: &str, kind: &str, to: &str) -> Value {
    json!({"spdxElementId": from, "relationshipType": kind, "relatedSpdxElement": to})
}

/// Scanners find advisories by `distro`, and by the source package in `upstream`.
fn package_url<'a>(package: &'a Package, installed: &'a Installed) -> Result<PackageUrl<'a>> {
    let distribution = installed.distribution.as_deref();
    let distribution = distribution.unwrap_or(DEFAULT_DISTRIBUTION);

    // An RPM's epoch is a qualifier, and a Debian package's is part of its version.
    let (kind, epoch, version) = match (package.manager, package.version.split_once(':')) {
        (Manager::Rpm, Some((epoch, version))) => ("rpm", epoch, version),
        (Manager::Rpm, None) => ("rpm", "", package.version.as_str()),
        (Manager::Dpkg, _) => ("deb", "", package.version.as_str()),
    };

    let mut url = PackageUrl::new(kind, &package.name)?;
    url.with_namespace(vendor(distribution))?;
    url.with_version(version)?;

    qualify(&mut url, "arch", &package.arch)?;
    qualify(&mut url, "epoch", epoch)?;
    qualify(&mut url, "upstream", &upstream(package))?;
    if let Some(release) = &installed.release {
        qualify(&mut url, "distro", &format!("{distribution}-{release}"))?;
    }

    Ok(url)
}

/// A package URL may have no empty qualifier.
fn qualify(url: &mut PackageUrl<'_>, key: &'static str, value: &str) -> Result<()> {
    if !value.is_empty() {
        url.add_qualifier(key, value.to_owned())?;
    }

    Ok(())
}

fn vendor(distribution: &str) -> &str {
    match distribution {
        "rhel" | "rhcos" => "redhat",
        other => other,
    }
}

/// dpkg writes `NAME (VERSION)` where the source's version is not the package's.
fn upstream(package: &Package) -> String {
    match package.source.split_once(" (") {
        Some((name, version)) => format!("{name}@{}", version.trim_end_matches(')')),
        None => package.source.clone(),
    }
}

/// SPDX allows neither a fraction of a second nor an offset.
fn created(image: &Image) -> String {
    let config = image.config_json().unwrap_or_default();
    let stated = config["created"].as_str().unwrap_or_default();
    let time = stated.parse().unwrap_or(Timestamp::UNIX_EPOCH);

    format!("{:.0}", time.max(Timestamp::UNIX_EPOCH))
}
