//! A container image → an ostree commit, for the plain ostree back end.
//!
//! The layers beneath the config layer are unpacked into a working tree and committed once. Each
//! revision's config layer then becomes a commit on top of that one.

use std::io::BufRead;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, bail};
use tokio::runtime::Handle;

use super::Refused;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::sha256_hex;
use crate::host::{Host, STATE, unpack};
use crate::image::archive;
use crate::image::manifest::{Descriptor, own_architecture};
use crate::registry::Registry;
use crate::registry::access::Access;

struct Import<'a> {
    host: &'a Host,
    registry: Registry,
    name: Name,
    /// The working tree, as a path of the host.
    tree: String,
}

/// Returns the commit's checksum.
pub fn import(host: &Host, image: &ImageRef, access: &Access) -> Result<String> {
    let import = Import {
        host,
        registry: host.registry(access)?,
        name: image.into(),
        tree: format!("{STATE}/import"),
    };

    let found =
        Handle::current().block_on(import.registry.image(image, own_architecture(), false))?;
    let architecture = found.architecture();
    if architecture != own_architecture() {
        bail!(Refused(format!(
            "the image is for {architecture:?} and this host is {}; use a base for both",
            own_architecture()
        )));
    }

    let mut lower_layers = found.manifest.layers()?;
    let config_layer = found.config_layer()?;
    if config_layer.is_some() {
        lower_layers.pop();
    }

    let imported = import.commit_image(&lower_layers, config_layer.as_ref());
    import.remove_tree()?;
    imported
}

/// The name under which the commit of just these layers is held.
fn ref_name(layers: &[Descriptor]) -> String {
    let digests: Vec<&str> = layers.iter().map(|layer| layer.digest.as_str()).collect();

    format!("lower/{}", sha256_hex(digests.join(",").as_bytes()))
}

/// The commit of an image's first layers, from an earlier import.
struct Imported {
    layer_count: usize,
    commit: String,
}

impl Import<'_> {
    fn commit_image(&self, lower: &[Descriptor], config: Option<&Descriptor>) -> Result<String> {
        let lower = self.commit_lower_layers(lower)?;

        match config {
            Some(layer) => self.commit_config_layer(&lower, layer),
            None => Ok(lower),
        }
    }

    fn commit_lower_layers(&self, layers: &[Descriptor]) -> Result<String> {
        let imported = self.longest_imported(layers)?;
        let done = imported.as_ref().map_or(0, |imported| imported.layer_count);
        let start = imported.as_ref().map(|imported| imported.commit.as_str());
        if let Some(commit) = start
            && done == layers.len()
        {
            return Ok(commit.to_owned());
        }

        self.reset_tree(start)?;
        for layer in &layers[done..] {
            self.unpack(layer)?;
        }
        unpack::finish(&self.host.root.join(&self.tree))?;
        let commit = self.commit(None)?;

        // Only the newest is held, with what it grew from. Deployments hold their own commits.
        self.host.release_commits("lower")?;
        if let Some(start) = start {
            self.host.hold_commit(&ref_name(&layers[..done]), start)?;
        }
        self.host.hold_commit(&ref_name(layers), &commit)?;

        Ok(commit)
    }

    fn longest_imported(&self, layers: &[Descriptor]) -> Result<Option<Imported>> {
        let refs = self.host.repository(&["refs"])?;

        for layer_count in (1..=layers.len()).rev() {
            let name = ref_name(&layers[..layer_count]);
            if refs.contains(&name) {
                let output = self
                    .host
                    .repository(&["rev-parse", &format!("laminate/{name}")])?;
                let commit = output.trim().to_owned();
                return Ok(Some(Imported {
                    layer_count,
                    commit,
                }));
            }
        }

        Ok(None)
    }

    /// ostree can lay a tree over a commit without a checkout, unless it removes a path or changes
    /// its type.
    fn commit_config_layer(&self, lower: &str, layer: &Descriptor) -> Result<String> {
        self.reset_tree(None)?;
        let has_whiteouts = self.unpack(layer)?;
        if !has_whiteouts && let Ok(commit) = self.commit(Some(lower)) {
            return Ok(commit);
        }

        self.reset_tree(Some(lower))?;
        self.unpack(layer)?;
        self.commit(None)
    }

    /// Makes the working tree a checkout of `commit`, or empty.
    fn reset_tree(&self, commit: Option<&str>) -> Result<()> {
        self.remove_tree()?;

        if let Some(commit) = commit {
            let tree = self.host.path_argument(&self.tree);
            self.host
                .repository(&["checkout", "--fsync=false", commit, &tree])?;
        } else {
            let tree = self.host.root.join(&self.tree);
            std::fs::create_dir_all(&tree)?;
            std::fs::set_permissions(&tree, PermissionsExt::from_mode(0o755))?;
        }

        Ok(())
    }

    /// Says whether the layer removes anything.
    fn unpack(&self, layer: &Descriptor) -> Result<bool> {
        let tree = self.host.root.join(&self.tree);
        let unpack =
            move |layer: &mut dyn BufRead| unpack::layer(archive::decompress(layer)?, &tree);
        Handle::current().block_on(self.registry.read_blob(&self.name, layer, unpack))
    }

    /// With a fixed time, so that an image always gives the same commit. Files are copied: the tree
    /// and the repository are on different mounts, across which ostree can neither move nor link
    /// them.
    fn commit(&self, over: Option<&str>) -> Result<String> {
        let directory = self.host.path_argument(&self.tree);
        let tree = format!("--tree=dir={directory}");
        let base = over.map(|commit| format!("--base={commit}"));

        let mut args = vec![
            "commit",
            "--orphan",
            "--timestamp=1970-01-02 00:00:00 +0000",
            &tree,
        ];
        args.extend(base.as_deref());

        // Files are labelled by the image's own policy, which knows the programs that it brings.
        let policy = match over {
            Some(_) => "--selinux-policy-from-base".to_owned(),
            None => format!("--selinux-policy={directory}"),
        };
        if self.host.has_selinux() {
            args.push(&policy);
        }

        Ok(self.host.repository(&args)?.trim().to_owned())
    }

    fn remove_tree(&self) -> Result<()> {
        unpack::remove(&self.host.root.join(&self.tree))
    }
}
