//! A base image shaped like CoreOS and made of busybox.
//!
//! ostree can deploy it and buildah can run commands in it. Every lab node starts out on it, and
//! tests make other images by pushing a [`Layer`] on top.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{Registry, Run, tools};

const DIRECTORIES: [&str; 9] = [
    "/boot",
    "/dev",
    "/proc",
    "/run",
    "/sys",
    "/sysroot",
    "/usr/sbin",
    "/usr/share",
    "/var",
];
const LINKS: [(&str, &str); 10] = [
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
const KERNEL: &str = "/usr/lib/modules/6.12.0-lab/vmlinuz";
const INITRAMFS: &str = "/usr/lib/modules/6.12.0-lab/initramfs.img";
const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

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
        let reference = registry.reference("os/coreos:stable");
        let tree = scratch.join("tree");

        let mut append = registry.crane(&["append", "--oci-empty-base", "--new_tag", &reference]);
        for (name, layer) in [("system", system()?), ("settings", settings()?)] {
            let archive = layer.archive(&scratch.join(name))?;
            append.arg("--new_layer").arg(archive);
            layer.write(&tree)?;
        }
        append.run()?;

        let mut mutate = registry.crane(&["mutate", &reference, "--tag", &reference]);
        mutate.args(["--set-platform", &platform()]);
        mutate.args(["--label", "ostree.bootable=true"]);
        mutate.args(["--label", "containers.bootc=1"]);
        mutate.args(["--env", PATH]);
        mutate.args(["--cmd", "/usr/bin/sh"]);
        let pinned = mutate.run()?;

        Ok(Self {
            reference,
            pinned,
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

/// The shell, the directory layout and a token kernel.
fn system() -> Result<Layer> {
    let busybox = tools::find("busybox")?;
    let applets = tools::command(&busybox).arg("--list").run()?;

    let mut layer = Layer::default().file("/usr/bin/busybox", 0o755, fs::read(&busybox)?);
    for applet in applets.lines().filter(|name| *name != "busybox") {
        layer = layer.link(&format!("/usr/bin/{applet}"), "busybox");
    }

    for dir in DIRECTORIES {
        layer = layer.dir(dir, 0o755);
    }
    for (path, target) in LINKS {
        layer = layer.link(path, target);
    }

    Ok(layer
        .dir("/tmp", 0o1777)
        .dir("/var/tmp", 0o1777)
        .file(KERNEL, 0o644, "not a kernel\n")
        .file(INITRAMFS, 0o644, "not an initramfs\n"))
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
    File { mode: u32, contents: Vec<u8> },
    Dir { mode: u32 },
    Link { target: String },
}

impl Layer {
    pub fn file(self, path: &str, mode: u32, contents: impl Into<Vec<u8>>) -> Self {
        let contents = contents.into();

        self.with(path, Entry::File { mode, contents })
    }

    pub fn dir(self, path: &str, mode: u32) -> Self {
        self.with(path, Entry::Dir { mode })
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        let target = target.to_owned();

        self.with(path, Entry::Link { target })
    }

    /// Writes the files into the new directory `tree`, and a repeatable tar of them beside it.
    pub fn archive(&self, tree: &Path) -> Result<PathBuf> {
        self.write(tree)?;

        let mut top_names = Vec::new();
        for entry in fs::read_dir(tree)? {
            top_names.push(entry?.file_name());
        }
        top_names.sort();

        let archive = tree.with_extension("tar");
        let mut tar = tools::command("tar");
        tar.args(["--create", "--sort=name", "--mtime=@0"]);
        tar.args(["--owner=0", "--group=0", "--numeric-owner"]);
        tar.arg("--file").arg(&archive);
        tar.arg("--directory").arg(tree);
        tar.arg("--").args(top_names);
        tar.run()?;

        Ok(archive)
    }

    /// Adds the files beneath `source` at `path`, with mode 0644.
    pub(crate) fn copy(mut self, source: &Path, path: &str) -> Result<Self> {
        if !source.is_dir() {
            return Ok(self.file(path, 0o644, fs::read(source)?));
        }

        for entry in fs::read_dir(source)? {
            let entry = entry?;
            let inner_path = format!("{path}/{}", entry.file_name().display());
            self = self.copy(&entry.path(), &inner_path)?;
        }
        Ok(self)
    }

    fn with(mut self, path: &str, entry: Entry) -> Self {
        let relative = path.trim_start_matches('/').to_owned();

        self.0.push((relative, entry));
        self
    }

    pub(crate) fn write(&self, root: &Path) -> Result<()> {
        for (relative, entry) in &self.0 {
            let path = root.join(relative);

            make_parents(&path)?;
            entry
                .write(&path)
                .with_context(|| format!("making {}", path.display()))?;
        }
        Ok(())
    }
}

impl Entry {
    fn write(&self, path: &Path) -> Result<()> {
        match self {
            Self::File { mode, contents } => {
                fs::write(path, contents)?;
                set_mode(path, *mode)
            }
            Self::Dir { mode } => {
                fs::create_dir_all(path)?;
                set_mode(path, *mode)
            }
            Self::Link { target } => Ok(symlink(target, path)?),
        }
    }
}

/// With mode 0755, whatever the umask.
fn make_parents(path: &Path) -> Result<()> {
    let parents = path.ancestors().skip(1);
    let missing: Vec<&Path> = parents.take_while(|dir| !dir.exists()).collect();

    for dir in missing.iter().rev() {
        fs::create_dir(dir)?;
        set_mode(dir, 0o755)?;
    }
    Ok(())
}

fn set_mode(path: &Path, mode: u32) -> Result<()> {
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(mode))?)
}
