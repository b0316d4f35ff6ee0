//! A real ostree sysroot in a directory, and what a shutdown and a boot do to it.
//!
//! Nothing is mounted. A boot reads the bootloader's entry, fills in `/run`, `/proc` and `/var` in
//! that deployment, and points the link `root` at it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::objects::{items, text};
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
    command.arg("--bounding-set=-sys_admin,-linux_immutable");
    command.arg("--inh-caps=-all");
    command.arg("ostree");
    command.env("OSTREE_SYSROOT_DEBUG", "mutable-deployments");

    command
}

impl Sysroot {
    /// With `tree`, an unpacked image, as its one deployment.
    pub fn install(&self, tree: &Path, bootloader: &str, arguments: &[&str]) -> Result<()> {
        self.initialise(bootloader)?;
        let commit = self.commit(tree)?;

        let mut deploy = self.admin(&["deploy", "--os", STATEROOT, &commit]);
        for argument in arguments {
            deploy.arg(format!("--karg-append={argument}"));
        }
        deploy.run()?;
        Ok(())
    }

    /// `ostree admin`, on this sysroot.
    pub fn admin(&self, args: &[&str]) -> Command {
        let mut command = ostree();
        command.arg("admin").args(args);
        command.arg(format!("--sysroot={}", self.disk().display()));

        command
    }

    /// `ostree`, on this sysroot's repository.
    pub fn repository(&self, args: &[&str]) -> Command {
        let repository = self.disk().join("ostree/repo");

        let mut command = ostree();
        command.args(args);
        command.arg(format!("--repo={}", repository.display()));
        command
    }

    pub fn deployment(&self, name: &str) -> PathBuf {
        self.stateroot().join("deploy").join(name)
    }

    /// `CHECKSUM.SERIAL`
    pub fn booted(&self) -> Result<String> {
        let deployment = fs::read_link(self.0.join("root"))?;
        let name = deployment.file_name().context("root leads nowhere")?;

        Ok(name.to_string_lossy().into_owned())
    }

    /// The `name` of what is staged, and the `args` that will deploy it.
    pub fn staged(&self) -> Option<Value> {
        let bytes = fs::read(self.0.join(STAGED)).ok()?;

        serde_json::from_slice(&bytes).ok()
    }

    /// The deployment that a clean reboot would start, if that is a staged one.
    pub fn unlocked(&self) -> Option<PathBuf> {
        let staged = self.staged()?;
        let is_locked = self.0.join(LOCKED).exists();

        (!is_locked).then(|| self.deployment(text(&staged["name"])))
    }

    /// Boots the bootloader's first entry.
    pub fn boot(&self, boot_id: &str) -> Result<()> {
        let command_line = self.first_command_line()?;
        let root = self.deployment_in(&command_line)?;

        self.imitate_mounts(&root)?;
        write_line(&root.join("run/ostree-booted"), "")?;
        write_line(&root.join("proc/cmdline"), &command_line)?;
        write_line(&root.join("proc/sys/kernel/random/boot_id"), boot_id)?;

        let mut tmpfiles = tools::command("systemd-tmpfiles");
        tmpfiles.args(["--create", "--prefix=/var", "--root"]);
        let outcome = tmpfiles.arg(&root).outcome()?;

        // As in systemd's own unit, a line that cannot be carried out does not fail the boot.
        const CANNOT_CREATE: i32 = 73;
        ensure!(
            matches!(outcome.code, Some(0 | CANNOT_CREATE)),
            "{}",
            outcome.stderr
        );

        let next = self.0.join("next");
        symlink(&root, &next)?;
        Ok(fs::rename(next, self.0.join("root"))?)
    }

    /// A clean shutdown deploys what is staged and unlocked. Any other end forgets it.
    pub fn shut_down(&self, is_clean: bool) -> Result<()> {
        let staged = self.staged();
        let may_deploy = is_clean && !self.0.join(LOCKED).exists();
        self.unstage()?;

        // Where ostree leaves word of a deployment that failed.
        let stamps = self.0.join("root/boot/ostree");
        match staged {
            Some(staged) if may_deploy => {
                if let Err(error) = self.deploy(&staged) {
                    fs::create_dir_all(&stamps)?;
                    fs::write(stamps.join("finalize-failure.stamp"), error.to_string())?;
                }
            }
            _ => {
                let _ = fs::remove_dir_all(stamps);
            }
        }

        fs::remove_file(self.shared_var())?;
        Ok(fs::rename(self.0.join("root/var"), self.shared_var())?)
    }

    pub fn unstage(&self) -> Result<()> {
        let staged = self.staged();
        let _ = fs::remove_file(self.0.join(STAGED));
        let _ = fs::remove_file(self.0.join(LOCKED));

        let Some(name) = staged.as_ref().and_then(|staged| staged["name"].as_str()) else {
            return Ok(());
        };
        let tree = self.deployment(name);
        if tree.exists() {
            fs::remove_dir_all(tree)?;
        }
        Ok(())
    }

    fn initialise(&self, bootloader: &str) -> Result<()> {
        fs::create_dir_all(self.disk())?;
        let mut init = ostree();
        init.args(["admin", "init-fs", "--modern"]);
        init.arg(self.disk()).run()?;

        for (key, value) in [("core.fsync", "false"), ("sysroot.bootloader", bootloader)] {
            self.repository(&["config", "set", key, value]).run()?;
        }
        if bootloader == "syslinux" {
            self.seed_syslinux()?;
        }

        self.admin(&["os-init", STATEROOT]).run()?;
        Ok(())
    }

    /// ostree rewrites `syslinux.cfg`, and does not make the first one.
    fn seed_syslinux(&self) -> Result<()> {
        let boot = self.disk().join("boot");

        fs::create_dir(boot.join("loader.0"))?;
        symlink("loader.0", boot.join("loader"))?;
        fs::write(boot.join("loader/syslinux.cfg"), "")?;

        fs::create_dir(boot.join("syslinux"))?;
        symlink("../loader/syslinux.cfg", boot.join("syslinux/syslinux.cfg"))?;
        Ok(())
    }

    /// Returns the commit's checksum.
    fn commit(&self, tree: &Path) -> Result<String> {
        let copy = self.0.join("tree");
        tools::command("cp").arg("-a").arg(tree).arg(&copy).run()?;
        fs::rename(copy.join("etc"), copy.join("usr/etc"))?;

        let mut commit = self.repository(&["commit", "--orphan", "--consume"]);
        commit.arg(&copy).run()
    }

    fn deploy(&self, staged: &Value) -> Result<()> {
        // A file of this name stands for a /boot with no room.
        if self.0.join("boot-is-full").exists() {
            bail!("Installing kernel: No space left on device");
        }

        let args = items(&staged["args"]).iter().map(text);
        self.admin(&[]).args(args).run()?;
        Ok(())
    }

    /// The kernel's command line in the entry that the bootloader would choose.
    fn first_command_line(&self) -> Result<String> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(self.disk().join("boot/loader/entries"))? {
            entries.push(entry?.path());
        }

        let first = entries.iter().max().context("there is no boot entry")?;
        let entry = fs::read_to_string(first)?;

        let options = entry.lines().find_map(|line| line.strip_prefix("options "));
        Ok(options.context("the boot entry has no options")?.to_owned())
    }

    fn deployment_in(&self, command_line: &str) -> Result<PathBuf> {
        let mut arguments = command_line.split(' ');
        let link = arguments.find_map(|argument| argument.strip_prefix("ostree=/"));
        let link = link.context("the boot entry names no deployment")?;

        Ok(self.disk().join(link).canonicalize()?)
    }

    fn imitate_mounts(&self, root: &Path) -> Result<()> {
        for name in ["run", "proc", "var", "sysroot"] {
            let _ = fs::remove_dir_all(root.join(name));
        }

        // The shared /var is moved in, which keeps its inodes.
        fs::rename(self.shared_var(), root.join("var"))?;
        symlink(root.join("var"), self.shared_var())?;

        Ok(symlink(self.disk(), root.join("sysroot"))?)
    }

    /// What a real host has at `/sysroot`.
    fn disk(&self) -> PathBuf {
        self.0.join("sysroot")
    }

    fn stateroot(&self) -> PathBuf {
        self.disk().join("ostree/deploy").join(STATEROOT)
    }

    fn shared_var(&self) -> PathBuf {
        self.stateroot().join("var")
    }
}

/// Writes a file of one line, and its parents.
fn write_line(path: &Path, line: &str) -> Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }

    Ok(fs::write(path, format!("{line}\n"))?)
}
