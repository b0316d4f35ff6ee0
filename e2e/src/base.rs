//! A base image shaped like CoreOS and made of busybox: ostree can deploy it and buildah can run commands in it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{Registry, Run, tools};

#[derive(Clone, Debug)]
pub struct Base {
    /// `host/os/coreos:stable`
    pub reference: String,
    /// `host/os/coreos@sha256:…`
    pub pinned: String,
    /// The image, unpacked.
    pub tree: PathBuf,
}

impl Base {
    pub(crate) fn push(registry: &Registry) -> Result<Self> {
        let scratch = tempfile::tempdir_in(registry.sandbox.dir())?.keep();
        let (reference, tree) = (registry.reference("os/coreos:stable"), scratch.join("tree"));
        let layers = [("system", system()?), ("settings", settings()?)];
        let mut append = registry.crane(&["append", "--oci-empty-base", "--new_tag", &reference]);
        for (name, layer) in &layers {
            append
                .arg("--new_layer")
                .arg(layer.archive(&scratch.join(name))?);
            layer.write(&tree)?;
        }
        append.run()?;
        let mut mutate = registry.crane(&[
            "mutate",
            &reference,
            "--tag",
            &reference,
            "--set-platform",
            &platform(),
        ]);
        mutate.args([
            "--label",
            "ostree.bootable=true",
            "--label",
            "containers.bootc=1",
        ]);
        mutate.args([
            "--env",
            "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin",
            "--cmd",
            "/usr/bin/sh",
        ]);
        Ok(Self {
            pinned: mutate.run()?,
            reference,
            tree,
        })
    }
}

/// This machine's platform, as images name it.
pub fn platform() -> String {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    format!("linux/{architecture}")
}

/// The shell, a token kernel and the directory layout.
fn system() -> Result<Layer> {
    let busybox = tools::find("busybox")?;
    let mut layer = Layer::default().file("/usr/bin/busybox", 0o755, fs::read(&busybox)?);
    for applet in tools::command(&busybox)
        .arg("--list")
        .run()?
        .lines()
        .filter(|name| *name != "busybox")
    {
        layer = layer.link(&format!("/usr/bin/{applet}"), "busybox");
    }
    for dir in [
        "/boot",
        "/dev",
        "/proc",
        "/run",
        "/sys",
        "/sysroot",
        "/usr/sbin",
        "/usr/share",
        "/var",
    ] {
        layer = layer.dir(dir, 0o755);
    }
    let links = [
        ("/bin", "usr/bin"),
        ("/sbin", "usr/sbin"),
        ("/lib", "usr/lib"),
        ("/home", "var/home"),
        ("/opt", "var/opt"),
        ("/root", "var/roothome"),
        ("/srv", "var/srv"),
        ("/usr/local", "../var/usrlocal"),
        ("/var/run", "../run"),
        ("/ostree", "sysroot/ostree"),
    ];
    Ok(links
        .iter()
        .fold(layer, |layer, (path, target)| layer.link(path, target))
        .dir("/tmp", 0o1777)
        .dir("/var/tmp", 0o1777)
        .file(
            "/usr/lib/modules/6.12.0-lab/vmlinuz",
            0o644,
            "not a kernel\n",
        )
        .file(
            "/usr/lib/modules/6.12.0-lab/initramfs.img",
            0o644,
            "not an initramfs\n",
        ))
}

/// The text files of `e2e/base`, and what git cannot hold of them.
fn settings() -> Result<Layer> {
    let mut layer = Layer::default().copy(&tools::repository().join("e2e/base"), "")?;
    for unit in ["chronyd.service", "kubelet.service"] {
        let link = format!("/etc/systemd/system/multi-user.target.wants/{unit}");
        layer = layer.link(&link, &format!("/usr/lib/systemd/system/{unit}"));
    }
    Ok(layer.link("/etc/os-release", "../usr/lib/os-release").file(
        "/etc/shadow",
        0o600,
        "root:*:::::::\ncore:*:::::::\n",
    ))
}

/// Files for an image, all owned by root. Parent directories that are not named get mode 0755.
#[derive(Clone, Default)]
pub struct Layer(Vec<(String, Entry)>);

#[derive(Clone)]
enum Entry {
    File(u32, Vec<u8>),
    Dir(u32),
    Link(String),
}

impl Layer {
    pub fn file(self, path: &str, mode: u32, contents: impl Into<Vec<u8>>) -> Self {
        self.with(path, Entry::File(mode, contents.into()))
    }

    pub fn dir(self, path: &str, mode: u32) -> Self {
        self.with(path, Entry::Dir(mode))
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.with(path, Entry::Link(target.to_owned()))
    }

    /// Adds the files beneath `source` at `path`, with mode 0644.
    fn copy(mut self, source: &Path, path: &str) -> Result<Self> {
        if !source.is_dir() {
            return Ok(self.file(path, 0o644, fs::read(source)?));
        }
        for entry in fs::read_dir(source)? {
            let entry = entry?;
            self = self.copy(
                &entry.path(),
                &format!("{path}/{}", entry.file_name().display()),
            )?;
        }
        Ok(self)
    }

    fn with(mut self, path: &str, entry: Entry) -> Self {
        self.0
            .push((path.trim_start_matches('/').to_owned(), entry));
        self
    }

    fn write(&self, root: &Path) -> Result<()> {
        let set_mode =
            |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode));
        for (name, entry) in &self.0 {
            let path = root.join(name);
            let missing: Vec<&Path> = path
                .ancestors()
                .skip(1)
                .take_while(|dir| !dir.exists())
                .collect();
            for dir in missing.iter().rev() {
                fs::create_dir(dir).and_then(|()| set_mode(dir, 0o755))?;
            }
            match entry {
                Entry::File(mode, contents) => {
                    fs::write(&path, contents).and_then(|()| set_mode(&path, *mode))
                }
                Entry::Dir(mode) => fs::create_dir_all(&path).and_then(|()| set_mode(&path, *mode)),
                Entry::Link(target) => symlink(target, &path),
            }
            .with_context(|| format!("making {}", path.display()))?;
        }
        Ok(())
    }

    /// Writes the files into the new directory `tree`, and a repeatable tar of them beside it.
    pub fn archive(&self, tree: &Path) -> Result<PathBuf> {
        self.write(tree)?;
        let mut top: Vec<_> = fs::read_dir(tree)?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<Result<_>>()?;
        top.sort();
        let archive = tree.with_extension("tar");
        let mut tar = tools::command("tar");
        tar.args([
            "--create",
            "--sort=name",
            "--mtime=@0",
            "--owner=0",
            "--group=0",
            "--numeric-owner",
            "--file",
        ]);
        tar.arg(&archive)
            .arg("--directory")
            .arg(tree)
            .arg("--")
            .args(top)
            .run()?;
        Ok(archive)
    }
}
