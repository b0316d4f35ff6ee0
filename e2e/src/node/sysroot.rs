//! A real ostree sysroot in a directory, and what a shutdown and a boot do to it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Run, tools};

pub const STATEROOT: &str = "lab";
pub const STAGED: &str = "root/run/ostree/staged-deployment";
pub const LOCKED: &str = "root/run/ostree/staged-deployment-locked";

/// A node's directory. `root` in it is a link to the booted deployment.
#[derive(Clone)]
pub struct Sysroot(pub PathBuf);

/// The real ostree. Without these capabilities it cannot freeze this machine's file system, as it
/// otherwise does around each deployment, nor make directories immutable.
pub fn ostree() -> Command {
    let mut command = tools::command("setpriv");
    command
        .args([
            "--bounding-set=-sys_admin,-linux_immutable",
            "--inh-caps=-all",
            "ostree",
        ])
        .env("OSTREE_SYSROOT_DEBUG", "mutable-deployments");
    command
}

impl Sysroot {
    /// With `tree`, an unpacked image, as its one deployment.
    pub fn install(&self, tree: &Path, bootloader: &str, arguments: &[&str]) -> Result<()> {
        let (sysroot, copy) = (self.0.join("sysroot"), self.0.join("tree"));
        fs::create_dir_all(&sysroot)?;
        ostree()
            .args(["admin", "init-fs", "--modern"])
            .arg(&sysroot)
            .run()?;
        for (key, value) in [("core.fsync", "false"), ("sysroot.bootloader", bootloader)] {
            self.repository(&["config", "set", key, value]).run()?;
        }
        if bootloader == "syslinux" {
            // ostree rewrites this file, and does not make the first one.
            let boot = sysroot.join("boot");
            fs::create_dir(boot.join("loader.0")).and(fs::create_dir(boot.join("syslinux")))?;
            symlink("loader.0", boot.join("loader"))
                .and_then(|()| fs::write(boot.join("loader/syslinux.cfg"), ""))?;
            symlink("../loader/syslinux.cfg", boot.join("syslinux/syslinux.cfg"))?;
        }
        self.admin(&["os-init", STATEROOT]).run()?;
        tools::command("cp").arg("-a").arg(tree).arg(&copy).run()?;
        fs::rename(copy.join("etc"), copy.join("usr/etc"))?;
        let commit = self
            .repository(&["commit", "--orphan", "--consume"])
            .arg(&copy)
            .run()?;
        self.admin(&["deploy", "--os", STATEROOT, &commit])
            .args(
                arguments
                    .iter()
                    .map(|argument| format!("--karg-append={argument}")),
            )
            .run()
            .map(drop)
    }

    pub fn admin(&self, args: &[&str]) -> Command {
        let mut command = ostree();
        command
            .arg("admin")
            .args(args)
            .arg(format!("--sysroot={}", self.0.join("sysroot").display()));
        command
    }

    pub fn repository(&self, args: &[&str]) -> Command {
        let mut command = ostree();
        command.args(args).arg(format!(
            "--repo={}",
            self.0.join("sysroot/ostree/repo").display()
        ));
        command
    }

    pub fn deployment(&self, name: &str) -> PathBuf {
        self.0
            .join(format!("sysroot/ostree/deploy/{STATEROOT}/deploy/{name}"))
    }

    /// `CHECKSUM.SERIAL`
    pub fn booted(&self) -> Result<String> {
        Ok(fs::read_link(self.0.join("root"))?
            .file_name()
            .context("root leads nowhere")?
            .to_string_lossy()
            .into_owned())
    }

    pub fn staged(&self) -> Option<Value> {
        serde_json::from_slice(&fs::read(self.0.join(STAGED)).ok()?).ok()
    }

    /// Boots the bootloader's first entry.
    pub fn boot(&self, boot_id: &str) -> Result<()> {
        let entries = fs::read_dir(self.0.join("sysroot/boot/loader/entries"))?
            .map(|entry| Ok(entry?.path()));
        let entry = fs::read_to_string(
            entries
                .collect::<Result<Vec<PathBuf>>>()?
                .into_iter()
                .max()
                .context("there is no boot entry")?,
        )?;
        let line = entry
            .lines()
            .find_map(|line| line.strip_prefix("options "))
            .context("the boot entry has no options")?;
        let link = line
            .split(' ')
            .find_map(|argument| argument.strip_prefix("ostree=/"))
            .context("the boot entry names no deployment")?;
        let root = self.0.join("sysroot").join(link).canonicalize()?;
        for name in ["run", "proc", "var", "sysroot"] {
            let _ = fs::remove_dir_all(root.join(name));
        }
        // In place of mounts. The shared /var is moved in, which keeps its inodes.
        fs::rename(self.shared_var(), root.join("var"))
            .and_then(|()| symlink(root.join("var"), self.shared_var()))?;
        symlink(self.0.join("sysroot"), root.join("sysroot"))?;
        for (path, text) in [
            ("run/ostree-booted", ""),
            ("proc/cmdline", line),
            ("proc/sys/kernel/random/boot_id", boot_id),
        ] {
            let path = root.join(path);
            fs::create_dir_all(path.parent().unwrap_or(&root))
                .and_then(|()| fs::write(&path, format!("{text}\n")))?;
        }
        tools::command("systemd-tmpfiles")
            .args(["--create", "--prefix=/var", "--root"])
            .arg(&root)
            .run()?;
        symlink(&root, self.0.join("next"))
            .and_then(|()| fs::rename(self.0.join("next"), self.0.join("root")))?;
        Ok(())
    }

    /// A clean shutdown deploys what is staged and unlocked. Any other end forgets it.
    pub fn shut_down(&self, is_clean: bool) -> Result<()> {
        let staged = self
            .staged()
            .filter(|_| is_clean && !self.0.join(LOCKED).exists());
        self.unstage()?;
        if let Some(staged) = staged {
            // A file of this name stands for a /boot with no room.
            let deployed = match self.0.join("boot-is-full").exists() {
                true => Err(anyhow::anyhow!(
                    "Installing kernel: No space left on device"
                )),
                false => self
                    .admin(&[])
                    .args(
                        staged["args"]
                            .as_array()
                            .into_iter()
                            .flatten()
                            .filter_map(Value::as_str),
                    )
                    .run(),
            };
            if let Err(error) = deployed {
                let stamp = self.0.join("root/boot/ostree");
                fs::create_dir_all(&stamp).and_then(|()| {
                    fs::write(stamp.join("finalize-failure.stamp"), error.to_string())
                })?;
            }
        } else {
            let _ = fs::remove_dir_all(self.0.join("root/boot/ostree"));
        }
        fs::remove_file(self.shared_var())
            .and_then(|()| fs::rename(self.0.join("root/var"), self.shared_var()))?;
        Ok(())
    }

    pub fn unstage(&self) -> Result<()> {
        let name = self
            .staged()
            .and_then(|staged| Some(staged["name"].as_str()?.to_owned()));
        let _ = [STAGED, LOCKED].map(|file| fs::remove_file(self.0.join(file)));
        name.map(|name| self.deployment(&name))
            .filter(|tree| tree.exists())
            .map_or(Ok(()), fs::remove_dir_all)
            .map_err(Into::into)
    }

    fn shared_var(&self) -> PathBuf {
        self.0
            .join(format!("sysroot/ostree/deploy/{STATEROOT}/var"))
    }
}
