//! What an image says of itself, read from a deployment's tree or from the running host's root.
//!
//! The daemon compares a staged image with the booted one by these, before any reboot.

use anyhow::{Context, Result};
use serde::Deserialize;

use super::backend::Refused;
use super::root::Root;
use crate::api::describe;
use crate::config::{kernel_arguments, paths};
use crate::image::bootable;
use crate::image::own_record::{self, OwnRecord};
use crate::image::record::{self, Record};

const KERNEL_ARGUMENTS: &str = "/usr/lib/bootc/kargs.d";
/// It repeats the record's arguments, for machines that bootc installs from the image.
const OWN_KERNEL_ARGUMENTS: &str = "laminate.toml";
pub const BOUND_IMAGES: &str = "/usr/lib/bootc/bound-images.d";

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct KernelArguments {
    kargs: Vec<String>,
    match_architectures: Option<Vec<String>>,
}

impl KernelArguments {
    fn is_for_this_architecture(&self) -> bool {
        match &self.match_architectures {
            Some(names) => names.iter().any(|name| name == std::env::consts::ARCH),
            None => true,
        }
    }
}

/// That of a variant has the node's own content too.
pub fn record_in(tree: &Root) -> Result<Option<Record>> {
    let Some(bytes) = tree.read(record::PATH)? else {
        return Ok(None);
    };
    let refused = |error: anyhow::Error| Refused(describe(&error));
    let record = Record::parse(&bytes).map_err(refused)?;

    let Some(own) = tree.read(own_record::PATH)? else {
        return Ok(Some(record));
    };
    Ok(Some(OwnRecord::parse(&own).map_err(refused)?.over(record)))
}

/// Where a deployment's tree holds what belongs at `path`.
pub fn in_tree(path: &str) -> String {
    if paths::within(path, "/etc") {
        format!("/usr{path}")
    } else {
        record::carried_at(path)
    }
}

/// The arguments that the base or a Dockerfile asks for, on this architecture.
pub fn kernel_arguments(tree: &Root) -> Result<Vec<String>> {
    let mut names = tree.list(KERNEL_ARGUMENTS)?;
    names.retain(|name| name.ends_with(".toml") && name != OWN_KERNEL_ARGUMENTS);
    names.sort();

    let mut arguments = Vec::new();
    for name in names {
        let path = format!("{KERNEL_ARGUMENTS}/{name}");
        let text = tree.text(&tree.resolve(&path)?)?.unwrap_or_default();
        let file: KernelArguments =
            toml::from_str(&text).with_context(|| format!("the image's {path}"))?;

        if file.is_for_this_architecture() {
            for entry in &file.kargs {
                arguments.extend(kernel_arguments::split(entry));
            }
        }
    }

    Ok(arguments)
}

pub fn has_kernel(tree: &Root) -> Result<bool> {
    let [modules, ..] = bootable::KERNEL_DIRECTORIES;
    let versions = tree
        .list(modules)?
        .into_iter()
        .map(|version| format!("{modules}/{version}"));

    for directory in versions.chain(bootable::KERNEL_DIRECTORIES.map(str::to_owned)) {
        let names = tree.list(&directory)?;
        if names.iter().any(|name| bootable::is_kernel(name)) {
            return Ok(true);
        }
    }

    Ok(false)
}

/// Whether ostree makes `/etc` anew at every boot. It reads the first of two files that exists.
pub fn has_transient_etc(tree: &Root) -> Result<bool> {
    let in_etc = tree.text("/usr/etc/ostree/prepare-root.conf")?;
    let in_usr = tree.text("/usr/lib/ostree/prepare-root.conf")?;
    let config = in_etc.or(in_usr).unwrap_or_default();

    let lines = config.lines().map(str::trim);
    let after_heading = lines.skip_while(|line| *line != "[etc]").skip(1);
    let section = after_heading.take_while(|line| !line.starts_with('['));
    let mut settings = section.filter_map(|line| line.split_once('='));

    Ok(settings.any(|(key, value)| {
        key.trim() == "transient" && matches!(value.trim(), "true" | "yes" | "1")
    }))
}

/// Whether the image has the unit's file, its template's, or a Quadlet that makes it.
pub fn has_unit(tree: &Root, unit: &str) -> Result<bool> {
    if has_unit_file(tree, unit)? {
        return Ok(true);
    }

    // A Quadlet's service may have any name, so any Quadlet might make it.
    for directory in [
        "/usr/etc/containers/systemd",
        "/usr/share/containers/systemd",
    ] {
        if tree.list(directory)?.iter().any(|name| name.contains('.')) {
            return Ok(true);
        }
    }

    Ok(false)
}

pub fn has_unit_file(tree: &Root, unit: &str) -> Result<bool> {
    let (stem, kind) = unit.rsplit_once('.').unwrap_or((unit, ""));
    let template = match stem.split_once('@') {
        Some((prefix, _instance)) => format!("{prefix}@.{kind}"),
        None => unit.to_owned(),
    };

    for directory in ["/usr/etc/systemd/system", "/usr/lib/systemd/system"] {
        let names = tree.list(directory)?;
        if names.iter().any(|name| name == unit || *name == template) {
            return Ok(true);
        }
    }

    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Host;

    #[test]
    fn a_quadlet_may_make_a_unit_and_is_not_its_file() {
        let (_directory, host) =
            Host::temporary(&[("/usr/share/containers/systemd/agent.container", "")]);

        assert!(has_unit(&host.root, "greenboot-healthcheck.service").unwrap());
        assert!(!has_unit_file(&host.root, "greenboot-healthcheck.service").unwrap());
    }

    #[test]
    fn kernel_arguments_are_those_for_this_architecture_in_the_files_order() {
        let own = format!(
            "kargs = ['own']\nmatch-architectures = ['{}']",
            std::env::consts::ARCH
        );
        let (_directory, host) = Host::temporary(&[
            ("/usr/lib/bootc/kargs.d/20-own.toml", &own),
            ("/usr/lib/bootc/kargs.d/10-all.toml", "kargs = ['a=1', 'b']"),
            (
                "/usr/lib/bootc/kargs.d/30-other.toml",
                "kargs = ['other']\nmatch-architectures = ['m68k']",
            ),
            ("/usr/lib/bootc/kargs.d/laminate.toml", "kargs = ['config']"),
        ]);

        assert_eq!(kernel_arguments(&host.root).unwrap(), ["a=1", "b", "own"]);
    }

    #[test]
    fn only_the_etc_section_makes_etc_transient() {
        for (text, expected) in [
            (
                "[composefs]\nenabled = yes\n[etc]\ntransient = true\n",
                true,
            ),
            (
                "[etc]\n# transient = true\n[root]\ntransient = true\n",
                false,
            ),
        ] {
            let (_directory, host) =
                Host::temporary(&[("/usr/lib/ostree/prepare-root.conf", text)]);
            assert_eq!(has_transient_etc(&host.root).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn an_instance_is_known_by_its_template() {
        let (_directory, host) = Host::temporary(&[("/usr/lib/systemd/system/wg@.service", "")]);

        assert!(has_unit(&host.root, "wg@0.service").unwrap());
        assert!(!has_unit(&host.root, "wg.service").unwrap());
    }
}
