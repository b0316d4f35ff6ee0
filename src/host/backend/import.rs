//! A container image → an ostree commit. What lies beneath the config layer is imported once.

use std::io::BufRead;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, bail};
use tokio::runtime::Handle;

use super::{Refused, unpack};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::sha256_hex;
use crate::host::{Host, STATE};
use crate::image::archive;
use crate::image::manifest::{Descriptor, own_architecture};
use crate::registry::access::Access;
use crate::registry::{Registry, logged_progress};

struct Import<'a> {
    host: &'a Host,
    registry: Registry,
    name: Name,
    /// The working tree, as a path of the host.
    tree: String,
}

/// Returns the commit's checksum.
pub fn import(host: &Host, image: &ImageRef, access: &Access) -> Result<String> {
    let access = Access {
        credentials: host.logins(&access.credentials)?,
        ..access.clone()
    };
    let import = Import {
        host,
        registry: Registry::new(access, logged_progress()),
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
    let (mut layers, top) = (found.manifest.layers()?, found.config_layer()?);
    layers.truncate(layers.len() - usize::from(top.is_some()));
    let imported = import
        .lower(&layers)
        .and_then(|lower| top.map_or(Ok(lower.clone()), |top| import.config(&lower, &top)));
    import.clear().and(imported)
}

impl Import<'_> {
    fn lower(&self, layers: &[Descriptor]) -> Result<String> {
        let name_of = |count: usize| {
            let digests: Vec<&str> = layers[..count]
                .iter()
                .map(|layer| layer.digest.as_str())
                .collect();
            format!("lower/{}", sha256_hex(digests.join(",").as_bytes()))
        };
        let checksum = |count: usize| {
            self.host
                .repository(&["rev-parse", &format!("laminate/{}", name_of(count))])
        };
        let held = self.host.repository(&["refs"])?;
        let known = (1..=layers.len())
            .rev()
            .find(|count| held.contains(&name_of(*count)));
        let start = known
            .map(checksum)
            .transpose()?
            .map(|text| text.trim().to_owned());
        if let Some(whole) = start.clone().filter(|_| known == Some(layers.len())) {
            return Ok(whole);
        }
        self.start(start.as_deref())?;
        layers[known.unwrap_or(0)..]
            .iter()
            .try_for_each(|layer| self.unpack(layer).map(drop))?;
        unpack::finish(&self.host.root.join(&self.tree))?;
        let commit = self.commit(None)?;
        // Only the newest is held, with what it grew from. Deployments hold their own commits.
        self.host.release_commits("lower")?;
        if let Some((count, start)) = known.zip(start) {
            self.host.hold_commit(&name_of(count), &start)?;
        }
        self.host
            .hold_commit(&name_of(layers.len()), &commit)
            .map(|()| commit)
    }

    /// ostree can lay a tree over a commit without a checkout, unless it removes a path or changes its type.
    fn config(&self, lower: &str, layer: &Descriptor) -> Result<String> {
        self.start(None)?;
        if !self.unpack(layer)?
            && let Ok(commit) = self.commit(Some(lower))
        {
            return Ok(commit);
        }
        self.start(Some(lower))?;
        self.unpack(layer)?;
        self.commit(None)
    }

    fn start(&self, commit: Option<&str>) -> Result<()> {
        self.clear()?;
        let tree = self.host.root.join(&self.tree);
        match commit {
            Some(commit) => self
                .host
                .repository(&["checkout", "--fsync=false", commit, &self.seen()])
                .map(drop),
            None => Ok(std::fs::create_dir_all(&tree).and_then(|()| {
                std::fs::set_permissions(&tree, PermissionsExt::from_mode(0o755))
            })?),
        }
    }

    /// Says whether the layer removes anything.
    fn unpack(&self, layer: &Descriptor) -> Result<bool> {
        let tree = self.host.root.join(&self.tree);
        let unpack =
            move |layer: &mut dyn BufRead| unpack::layer(archive::decompress(layer)?, &tree);
        Handle::current().block_on(self.registry.read_blob(&self.name, layer, unpack))
    }

    /// With a fixed time, so that an image always gives the same commit. Files are copied: the tree and
    /// the repository are on different mounts, across which ostree can neither move nor link them.
    fn commit(&self, over: Option<&str>) -> Result<String> {
        let (base, tree) = (
            over.map(|commit| format!("--base={commit}")),
            format!("--tree=dir={}", self.seen()),
        );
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
            None => format!("--selinux-policy={}", self.seen()),
        };
        if self.host.has_selinux() {
            args.push(&policy);
        }

        Ok(self.host.repository(&args)?.trim().to_owned())
    }

    fn seen(&self) -> String {
        self.host
            .path_for_commands(&self.tree)
            .display()
            .to_string()
    }

    fn clear(&self) -> Result<()> {
        unpack::remove(Path::new(&self.host.root.join(&self.tree)))
    }
}
