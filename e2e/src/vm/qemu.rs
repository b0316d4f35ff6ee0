//! The guest's machine: qemu in software emulation, with its console in the lab's logs. Steps come
//! here for what no shell can do: cutting the power, and reading what a failed boot printed.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Result, ensure};

use super::{Disk, coreos, guest};
use crate::{Process, Run, Sandbox, tools, wait_for};

/// On the hub's loopback.
const MONITOR_PORT: &str = "4444";
/// In the lab's directory: the guest's own disk, and a link to the one that it was copied from.
const ROOT_DISK: &str = "disks/root.img";
const STOCK_DISK: &str = "disks/stock.img";

pub fn start(sandbox: &Sandbox, disk: &Disk) -> Result<Process> {
    let monitor = format!("tcp:127.0.0.1:{MONITOR_PORT},server=on,wait=off");
    let tap = guest::NAME;
    let nic = format!("tap,ifname={tap},script=no,downscript=no,model=virtio-net-pci");

    let mut qemu = sandbox.command("qemu-system-x86_64");
    qemu.args(["-accel", "tcg", "-cpu", "Nehalem", "-m", "2048"]);
    qemu.args(["-display", "none", "-serial", "stdio"]);
    qemu.args(["-monitor", &monitor]);
    qemu.args(["-nic", &nic]);

    match disk {
        Disk::Assembled(directory) => {
            for name in ["grub.img", "root.img"] {
                qemu.args(["-drive", &drive(sandbox, &directory.join(name), "raw")?]);
            }
            let stock = directory.join("root.img").canonicalize()?;
            symlink(stock, sandbox.dir().join(STOCK_DISK))?;
        }
        Disk::CoreOs { qcow2, .. } => {
            let ignition = sandbox.write("ignition.json", coreos::ignition()?.to_string())?;
            qemu.args(["-drive", &drive(sandbox, qcow2, "qcow2")?]);
            let config = format!("name=opt/com.coreos/config,file={}", ignition.display());
            qemu.args(["-fw_cfg", &config]);
        }
    }

    sandbox.spawn("console", qemu)
}

/// The guest loses all that it has not written to its disk, and starts again.
pub fn cut_power(sandbox: &Sandbox) -> Result<()> {
    tell_monitor(sandbox, "system_reset\n")?;
    Ok(())
}

/// Only a raw disk can be changed beneath qemu.
pub fn can_replace_disk(sandbox: &Sandbox) -> bool {
    sandbox.dir().join(STOCK_DISK).exists()
}

/// The guest starts again from the disk as it was assembled.
pub fn replace_disk(sandbox: &Sandbox) -> Result<()> {
    wait_for("qemu to stop the guest", || {
        let answer = tell_monitor(sandbox, "stop\ninfo status\n")?;
        ensure!(answer.contains("paused"), "it says {answer}");
        Ok(())
    })?;

    let [stock, root] = [STOCK_DISK, ROOT_DISK].map(|name| sandbox.dir().join(name));
    copy_disk(&stock, &root)?;

    tell_monitor(sandbox, "system_reset\ncont\n")?;
    Ok(())
}

fn tell_monitor(sandbox: &Sandbox, commands: &str) -> Result<String> {
    sandbox
        .command("busybox")
        .args(["nc", "127.0.0.1", MONITOR_PORT])
        .run_with(commands.as_bytes())
}

/// An existing file keeps its inode.
fn copy_disk(from: &Path, to: &Path) -> Result<()> {
    let mut copy = tools::command("cp");

    copy.arg("--sparse=always").args([from, to]).run()?;
    Ok(())
}

/// All that the console has shown, over every boot.
pub fn console(sandbox: &Sandbox) -> Result<String> {
    let bytes = fs::read(sandbox.dir().join("logs/console.log"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The option for a copy of a disk. This machine's own power is never cut, so the copy needs no
/// syncing.
fn drive(sandbox: &Sandbox, original: &Path, format: &str) -> Result<String> {
    let name = original.file_name().unwrap_or_default();
    let copy = sandbox.subdir("disks")?.join(name);
    copy_disk(original, &copy)?;

    Ok(format!(
        "if=virtio,cache=unsafe,format={format},file={}",
        copy.display()
    ))
}
