//! A lab node: the real daemon on a real ostree sysroot.
//!
//! The kubelet, systemd and the reboot are imitated. The daemon calls the programs of [`stand_in`],
//! which leave requests as files, and [`Machine::tend`] carries those out. [`sysroot`] does what a
//! shutdown and a boot do to the disk.

pub mod stand_in;
pub mod sysroot;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use anyhow::Result;
use serde_json::Value;

use self::stand_in::{
    COMMAND_LOG, FAILING_STAGING, FAULT, GUARD_REQUEST, IS_UP, POWER_CUT, REBOOT_REQUEST,
    SLOW_STAGING,
};
use self::sysroot::Sysroot;
use crate::exits::Role;
use crate::{Api, ControlPlane, Process, Sandbox, kubelet, lock, objects, tools};

const BOOT_GUARD: [&str; 2] = ["--guard", "boot"];
const DEADLINE_GUARD: [&str; 2] = ["--guard", "deadline"];
/// The link by which the daemon enables the guard.
const GUARD_LINK: &str = "/etc/systemd/system/sysinit.target.wants/laminate-guard.service";
const KUBELET_UNITS: [&str; 2] = ["kubelet.service", "k3s-agent.service"];
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub struct Machine {
    pub name: String,
    /// What the node now sees as `/`.
    pub root: PathBuf,
    pub daemon: Process,
    pub sysroot: Sysroot,
    boot_guard: Process,
    deadline_guard: Process,
    api: Api,
    sandbox: Sandbox,
    boots: AtomicU32,
    /// Whether its kubelet runs.
    is_up: AtomicBool,
    /// Whether the API server has been told of this boot.
    is_reported: AtomicBool,
    has_real_kubelet: bool,
    /// Held during a shutdown and a boot.
    power: Mutex<()>,
}

impl Machine {
    /// Installs `tree` and boots it. `node` is the Node to register. `kubelet` starts a real one,
    /// which then runs the daemon.
    pub fn start(
        plane: &ControlPlane,
        node: &Value,
        tree: &Path,
        kubelet: Option<Command>,
    ) -> Result<Self> {
        let sandbox = &plane.sandbox;
        let name = objects::name(node);

        let sysroot = Sysroot(sandbox.subdir(&format!("nodes/{name}"))?);
        sysroot.install(tree, "none", &["root=LABEL=root", "rw"])?;
        plane.api.create("nodes", node)?;

        let has_real_kubelet = kubelet.is_some();
        let daemon = match kubelet {
            Some(kubelet) => Process::new(sandbox, name, kubelet)?,
            None => {
                let command = daemon_command(plane, &sysroot, name)?;
                Process::supervised(sandbox, name, command, &plane.exits, Role::Daemon)?
            }
        };

        // The two guards never run at once, and share a log.
        let guard_name = format!("{name}-guard");
        let guard = |args: &[&str]| {
            let command = host_command(sandbox, &sysroot, args)?;
            Process::supervised(sandbox, &guard_name, command, &plane.exits, Role::Guard)
        };

        let machine = Self {
            name: name.to_owned(),
            root: sysroot.0.join("root"),
            daemon,
            boot_guard: guard(&BOOT_GUARD)?,
            deadline_guard: guard(&DEADLINE_GUARD)?,
            sysroot,
            api: plane.api.clone(),
            sandbox: sandbox.clone(),
            boots: AtomicU32::new(0),
            is_up: AtomicBool::new(false),
            is_reported: AtomicBool::new(false),
            has_real_kubelet,
            power: Mutex::default(),
        };
        machine.boot()?;
        machine.tend()?;
        Ok(machine)
    }

    /// A path of the node. Relative links on it lead where they do on the node.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub fn text(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path(path)).ok()
    }

    pub fn boots(&self) -> u32 {
        self.boots.load(Ordering::SeqCst)
    }

    pub fn is_up(&self) -> bool {
        self.is_up.load(Ordering::SeqCst)
    }

    /// Every `systemctl` and `ostree` command so far, a line each.
    pub fn commands(&self) -> String {
        fs::read_to_string(self.file(COMMAND_LOG)).unwrap_or_default()
    }

    /// Kills the daemon, or with `cut` the whole node, at this many steps from now.
    pub fn arm(&self, steps: u32, cut: bool) -> Result<()> {
        let kind = if cut { "cut" } else { "kill" };

        Ok(fs::write(self.file(FAULT), format!("{steps} {kind}"))?)
    }

    /// Says whether the fault had struck.
    pub fn disarm(&self) -> bool {
        fs::remove_file(self.file(FAULT)).is_err()
    }

    /// Makes each staging last until this is called with `false`.
    pub fn set_slow_staging(&self, is_slow: bool) -> Result<()> {
        self.set_marker(SLOW_STAGING, is_slow)
    }

    pub fn set_failing_staging(&self, is_failing: bool) -> Result<()> {
        self.set_marker(FAILING_STAGING, is_failing)
    }

    fn set_marker(&self, name: &str, is_set: bool) -> Result<()> {
        if is_set {
            return Ok(fs::write(self.file(name), "")?);
        }
        Ok(fs::remove_file(self.file(name))?)
    }

    /// A file as the image has it that a clean reboot would start.
    pub fn text_of_next_boot(&self, path_in_etc: &str) -> Option<String> {
        let tree = self.sysroot.unlocked().unwrap_or_else(|| self.root.clone());

        fs::read_to_string(tree.join(format!("usr{path_in_etc}"))).ok()
    }

    pub fn reboot(&self, is_clean: bool) -> Result<()> {
        let _power = lock(&self.power);

        self.shut_down_and_boot(is_clean)
    }

    /// What the unit of `laminate ignition` runs.
    pub fn first_boot(&self, image: &str) -> Result<Command> {
        role_command(&self.sandbox, &self.sysroot, "first-boot", &[image])
    }

    /// Kills the daemon. From now on, it and the guards run the binary that the sandbox now names.
    pub fn replace_daemon(&self, plane: &ControlPlane) -> Result<()> {
        let _power = lock(&self.power);

        let guard = |args: &[&str]| host_command(&self.sandbox, &self.sysroot, args);
        self.boot_guard.set_command(guard(&BOOT_GUARD)?);
        self.deadline_guard.set_command(guard(&DEADLINE_GUARD)?);

        let daemon = daemon_command(plane, &self.sysroot, &self.name)?;
        self.daemon.set_command(daemon);
        self.daemon.restart()
    }

    /// Does what systemd and the kubelet would do now. Call it often.
    pub fn tend(&self) -> Result<()> {
        let _power = lock(&self.power);

        if self.take_request(POWER_CUT) {
            self.shut_down_and_boot(false)?;
        } else if self.take_request(REBOOT_REQUEST) {
            self.shut_down_and_boot(true)?;
        } else if self.take_request(GUARD_REQUEST) {
            self.deadline_guard.start()?;
        }

        if !self.has_real_kubelet && !self.is_reported.load(Ordering::SeqCst) {
            self.report_boot()?;
        }

        self.daemon.revive()
    }

    /// See [`Process::inspect`].
    pub(crate) fn inspect(&self) {
        self.daemon.inspect();
        self.boot_guard.inspect();
        self.deadline_guard.inspect();
    }

    /// A file in the node's directory, which holds its root.
    fn file(&self, name: &str) -> PathBuf {
        self.sysroot.0.join(name)
    }

    /// Says whether a stand-in had left this file, and removes it.
    fn take_request(&self, name: &str) -> bool {
        fs::remove_file(self.file(name)).is_ok()
    }

    pub(crate) fn report_boot(&self) -> Result<()> {
        let boot_id = self.text(BOOT_ID).unwrap_or_default();
        kubelet::report(&self.api, &self.name, boot_id.trim(), self.is_up())?;

        self.is_reported.store(true, Ordering::SeqCst);
        Ok(())
    }

    fn shut_down_and_boot(&self, is_clean: bool) -> Result<()> {
        self.daemon.kill();
        self.deadline_guard.kill();
        self.is_up.store(false, Ordering::SeqCst);

        self.sysroot.shut_down(is_clean)?;
        self.boot()
    }

    fn boot(&self) -> Result<()> {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
        self.sysroot.boot(boot_id.trim())?;
        self.boots.fetch_add(1, Ordering::SeqCst);

        if self.path(GUARD_LINK).is_symlink() {
            self.boot_guard.run_to_end()?;
            if self.file(REBOOT_REQUEST).exists() || self.file(POWER_CUT).exists() {
                return Ok(());
            }
            self.deadline_guard.start()?;
        }
        fs::write(self.file(IS_UP), "")?;

        let is_loaded = |unit| stand_in::load_state(&self.sysroot.0, unit) == "loaded";
        let has_kubelet = KUBELET_UNITS.into_iter().any(is_loaded);
        self.is_up.store(has_kubelet, Ordering::SeqCst);
        self.is_reported.store(false, Ordering::SeqCst);

        // The daemon is a pod, and so needs the kubelet.
        if has_kubelet {
            self.daemon.start()?;
        }
        Ok(())
    }
}

fn daemon_command(plane: &ControlPlane, sysroot: &Sysroot, node: &str) -> Result<Command> {
    let kubeconfig = plane.account_kubeconfig("laminate-daemon", Some(node))?;

    let mut command = host_command(&plane.sandbox, sysroot, &["--node", node])?;
    command.env("KUBECONFIG", kubeconfig);
    Ok(command)
}

fn host_command(sandbox: &Sandbox, sysroot: &Sysroot, args: &[&str]) -> Result<Command> {
    role_command(sandbox, sysroot, "daemon", args)
}

/// A role of laminate's on the node's root, finding only the stand-ins for the host's programs.
fn role_command(
    sandbox: &Sandbox,
    sysroot: &Sysroot,
    role: &str,
    args: &[&str],
) -> Result<Command> {
    // With that signal ignored, a limit on the size of files makes writes fail as a full disk does.
    let mut command = sandbox.command(tools::find("env")?);
    command.arg("--ignore-signal=XFSZ");

    command.arg(sandbox.binary()?);
    command.args([role, "--root"]);
    command.arg(sysroot.0.join("root"));
    command.args(args);

    command.env(stand_in::NODE, &sysroot.0);
    command.env(tools::REAL_PATH, tools::path());
    command.env("PATH", stand_in_dir(sandbox)?);
    Ok(command)
}

fn stand_in_dir(sandbox: &Sandbox) -> Result<PathBuf> {
    let dir = sandbox.subdir("stand-ins")?;
    let stand_in = tools::sibling("stand-in")?;

    for name in ["ostree", "systemctl"] {
        // Another node may have made it.
        let _ = symlink(&stand_in, dir.join(name));
    }
    Ok(dir)
}
