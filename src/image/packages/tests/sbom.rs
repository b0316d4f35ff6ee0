//! What an SBOM says. `e2e` has a real validator read one.

use serde_json::{Value, json};

use super::{STATUS, layer, package, status};
use crate::image::manifest::{Image, canonical};
use crate::image::packages::{Installed, Manager, Package, installed, spdx};
use crate::image::tests::facts;

fn document(installed: &Installed, created: &str) -> Value {
    let config = canonical(json!({"architecture": "amd64", "created": created}));
    let image = Image::of_parts(config, &[]);

    spdx::document("registry.example:5000/os/worker", &image, installed).unwrap()
}

/// The image's own comes first.
fn urls(installed: &Installed) -> Vec<String> {
    let document = document(installed, "");
    let url = |element: &Value| element["externalRefs"][0]["referenceLocator"].clone();
    let urls = document["packages"].as_array().unwrap().iter().map(url);

    serde_json::from_value(urls.collect()).unwrap()
}

fn on(distribution: &str, manager: Manager, words: &str, source: &str) -> Installed {
    let package = Package {
        source: source.to_owned(),
        ..package(manager, words)
    };

    Installed {
        packages: vec![package],
        distribution: Some(distribution.to_owned()),
        release: Some("9".to_owned()),
    }
}

#[test]
fn each_manager_has_its_form_of_package_url() {
    let rpm = on(
        "rhel",
        Manager::Rpm,
        "Gcc-c++ 2:1^a~b-3 x86_64",
        "gcc-1-3.src.rpm",
    );
    let deb = on("debian", Manager::Dpkg, "g++ 4:12+b1 amd64", "gcc (1.2)");

    assert_eq!(
        urls(&rpm)[1],
        "pkg:rpm/redhat/Gcc-c%2B%2B@1%5Ea~b-3?arch=x86_64&distro=rhel-9&epoch=2&upstream=gcc-1-3.src.rpm"
    );
    assert_eq!(
        urls(&deb)[1],
        "pkg:deb/debian/g%2B%2B@4:12%2Bb1?arch=amd64&distro=debian-9&upstream=gcc%401.2"
    );
}

#[test]
fn a_signing_key_is_no_software() {
    let key = on("fedora", Manager::Rpm, "gpg-pubkey 1-2 (none)", "");

    let [image] = &urls(&key)[..] else {
        panic!("{:?}", urls(&key));
    };
    assert!(image.starts_with("pkg:oci/worker@sha256:"), "{image}");
}

#[test]
fn the_distribution_comes_from_os_release() {
    let os_release = [
        ("/etc/os-release", "-> ../usr/lib/os-release"),
        (
            "/usr/lib/os-release",
            "ID_LIKE=x\nID=debian\nVERSION_ID=\"13\"\n",
        ),
    ];
    let url = |more| {
        let facts = facts(&[&layer(STATUS, status(&["a"]), more)]);
        urls(&installed(&facts).unwrap()).remove(1)
    };

    assert_eq!(url(&os_release), "pkg:deb/debian/a@1?distro=debian-13");
    assert_eq!(url(&[]), "pkg:deb/linux/a@1");
}

#[test]
fn the_time_is_the_images_in_whole_seconds() {
    let installed = on("debian", Manager::Dpkg, "a 1", "");
    let created = |stated| document(&installed, stated)["creationInfo"]["created"].take();

    assert_eq!(
        created("2026-01-02T04:04:05.678+01:00"),
        "2026-01-02T03:04:05Z"
    );
    assert_eq!(created("0001-01-01T00:00:00Z"), "1970-01-01T00:00:00Z");
    assert_eq!(created("never"), "1970-01-01T00:00:00Z");
}
