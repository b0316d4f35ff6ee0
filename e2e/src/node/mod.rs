//! A lab node: the real daemon on a real ostree sysroot. The kubelet, systemd and the reboot are imitated.

pub mod stand_in;
pub mod sysroot;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use anyhow::Result;
use serde_json::Value;

use self::sysroot::Sysroot;
use crate::{Api, ControlPlane, Process, Run, Sandbox, kubelet, lock, tools};

pub struct Machine {
    pub name: String,
    /// What the node now sees as `/`.
    pub root: PathBuf,
    pub daemon: Process,
    pub sysroot: Sysroot,
    deadline_guard: Process,
    api: Api,
    sandbox: Sandbox,
    boots: AtomicU32,
    /// Whether its kubelet runs, and whether the API server has been told so.
    is_up: AtomicBool,
    is_reported: AtomicBool,
    is_imitated: bool,
    power: Mutex<()>,
}

impl Machine {
    /// Installs `tree` and boots it. `node` is the Node to register. `kubelet` starts a real one, which then runs the daemon.
    pub fn start(
        plane: &ControlPlane,
        node: &Value,
        tree: &Path,
        kubelet: Option<Command>,
    ) -> Result<Self> {
        let (sandbox, name) = (&plane.sandbox, crate::objects::name(node));
        let sysroot = Sysroot(sandbox.subdir(&format!("nodes/{name}"))?);
        sysroot.install(tree, "none", &["root=LABEL=root", "rw"])?;
        plane.api.create("nodes", node)?;
        let is_imitated = kubelet.is_none();
        let daemon = match kubelet {
            Some(kubelet) => kubelet,
            None => {
                let mut daemon = host_command(sandbox, &sysroot, &["--node", name])?;
                daemon.env(
                    "KUBECONFIG",
                    plane.account_kubeconfig("laminate-daemon", Some(name))?,
                );
                daemon
            }
        };
        let machine = Self {
            name: name.to_owned(),
            root: sysroot.0.join("root"),
            daemon: Process::new(sandbox, name, daemon)?,
            deadline_guard: Process::new(
                sandbox,
                &format!("{name}-guard"),
                host_command(sandbox, &sysroot, &["--guard", "deadline"])?,
            )?,
            api: plane.api.clone(),
            sandbox: sandbox.clone(),
            boots: AtomicU32::new(0),
            is_up: AtomicBool::new(false),
            is_reported: AtomicBool::new(false),
            is_imitated,
            power: Mutex::default(),
            sysroot,
        };
        machine
            .boot()
            .and_then(|()| machine.tend())
            .map(|()| machine)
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
        fs::read_to_string(self.sysroot.0.join("commands.log")).unwrap_or_default()
    }

    /// Kills the daemon, or with `cut` the whole node, at this many steps from now.
    pub fn arm(&self, steps: u32, cut: bool) -> Result<()> {
        Ok(fs::write(
            self.sysroot.0.join("fault"),
            format!("{steps} {}", if cut { "cut" } else { "kill" }),
        )?)
    }

    /// Says whether the fault had struck.
    pub fn disarm(&self) -> bool {
        fs::remove_file(self.sysroot.0.join("fault")).is_err()
    }

    pub fn reboot(&self, is_clean: bool) -> Result<()> {
        let _power = lock(&self.power);
        self.cycle(is_clean)
    }

    /// Does what systemd and the kubelet would do now. Call it often.
    pub fn tend(&self) -> Result<()> {
        let _power = lock(&self.power);
        let is_asked = |file: PathBuf| fs::remove_file(file).is_ok();
        if is_asked(self.sysroot.0.join("power-cut")) {
            self.cycle(false)?;
        } else if is_asked(self.path("/run/reboot")) {
            self.cycle(true)?;
        } else if is_asked(self.path("/run/start-guard")) {
            self.deadline_guard.start()?;
        }
        if self.is_imitated && !self.is_reported.load(Ordering::SeqCst) {
            kubelet::report(
                &self.api,
                &self.name,
                self.text("/proc/sys/kernel/random/boot_id")
                    .unwrap_or_default()
                    .trim(),
                self.is_up(),
            )?;
            self.is_reported.store(true, Ordering::SeqCst);
        }
        self.daemon.revive()
    }

    fn cycle(&self, is_clean: bool) -> Result<()> {
        self.daemon.kill();
        self.deadline_guard.kill();
        self.is_up.store(false, Ordering::SeqCst);
        self.sysroot.shut_down(is_clean)?;
        self.boot()
    }

    fn boot(&self) -> Result<()> {
        self.sysroot
            .boot(fs::read_to_string("/proc/sys/kernel/random/uuid")?.trim())?;
        self.boots.fetch_add(1, Ordering::SeqCst);
        if self
            .path("/etc/systemd/system/sysinit.target.wants/laminate-guard.service")
            .is_symlink()
        {
            let mut guard = host_command(&self.sandbox, &self.sysroot, &["--guard", "boot"])?;
            let said = std::os::unix::process::CommandExt::process_group(&mut guard, 0)
                .outcome()?
                .stderr;
            std::io::Write::write_all(
                &mut fs::File::options()
                    .append(true)
                    .open(self.deadline_guard.log_path())?,
                said.as_bytes(),
            )?;
            if self.path("/run/reboot").exists() || self.sysroot.0.join("power-cut").exists() {
                return Ok(());
            }
            self.deadline_guard.start()?;
        }
        fs::write(self.path("/run/up"), "")?;
        // The daemon is a pod, and so needs the kubelet.
        let is_loaded = |unit: &&str| stand_in::load_state(&self.sysroot.0, unit) == "loaded";
        let has_kubelet = ["kubelet.service", "k3s-agent.service"]
            .iter()
            .any(is_loaded);
        self.is_up.store(has_kubelet, Ordering::SeqCst);
        self.is_reported.store(false, Ordering::SeqCst);
        if has_kubelet {
            self.daemon.start()
        } else {
            Ok(())
        }
    }
}

/// `laminate daemon` on the node's root, finding only the stand-ins for the host's programs.
fn host_command(sandbox: &Sandbox, sysroot: &Sysroot, args: &[&str]) -> Result<Command> {
    let programs = sandbox.subdir("stand-ins")?;
    for name in ["ostree", "systemctl"]
        .into_iter()
        .filter(|name| !programs.join(name).exists())
    {
        std::os::unix::fs::symlink(tools::sibling("stand-in")?, programs.join(name))
            .unwrap_or_default();
    }
    // With that signal ignored, a limit on the size of files makes writes fail as a full disk does.
    let mut command = sandbox.command(tools::find("env")?);
    command
        .arg("--ignore-signal=XFSZ")
        .arg(tools::laminate()?)
        .args(["daemon", "--root"])
        .arg(sysroot.0.join("root"))
        .args(args)
        .env(stand_in::NODE, &sysroot.0)
        .env(tools::REAL_PATH, tools::path())
        .env("PATH", programs);
    Ok(command)
}
