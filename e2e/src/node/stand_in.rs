//! What a lab node has for `systemctl`, and for the parts of `ostree` that need a booted host.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::sysroot::{LOCKED, STAGED, STATEROOT, Sysroot};
use crate::{Run, process};

/// The variable that names the node's directory.
pub const NODE: &str = "LAB_NODE";
/// Real deployments count up from 0.
const STAGED_SERIAL: u32 = 99;

/// Returns what to print.
pub fn run(program: &str, args: &[String]) -> Result<String> {
    let node = Sysroot(
        std::env::var_os(NODE)
            .context("this is for lab nodes only")?
            .into(),
    );
    let args: Vec<&str> = args
        .iter()
        .map(String::as_str)
        .filter(|arg| *arg != "--" && !arg.starts_with("--sysroot=") && !arg.starts_with("--repo="))
        .collect();
    let mut log = fs::File::options()
        .create(true)
        .append(true)
        .open(node.0.join("commands.log"))?;
    log.write_all(format!("{program} {}\n", args.join(" ")).as_bytes())?;
    strike(&node.0)?;
    let output = if program == "ostree" {
        ostree(&node, &args)
    } else {
        systemctl(&node.0, &args)
    };
    strike(&node.0).and(output)
}

/// The file `fault` holds a count and `kill` or `cut`. Each command counts twice: before and after it acts.
fn strike(node: &Path) -> Result<()> {
    let Ok(fault) = fs::read_to_string(node.join("fault")) else {
        return Ok(());
    };
    let Some((count, kind)) = fault.split_once(' ') else {
        return Ok(());
    };
    if let Some(left) = count.parse::<u32>()?.checked_sub(1) {
        return Ok(fs::write(node.join("fault"), format!("{left} {kind}"))?);
    }
    if kind == "cut" {
        fs::write(node.join("power-cut"), "")?;
    }
    fs::remove_file(node.join("fault"))?;
    // This process's own group: the daemon or the guard, and its children.
    process::send("KILL", "0")
}

fn ostree(node: &Sysroot, args: &[&str]) -> Result<String> {
    match args {
        ["admin", "status"] => {
            let (booted, real) = (
                format!("{STATEROOT} {}", node.booted()?),
                node.admin(&["status"]).run()?,
            );
            let staged = node.staged().map(|staged| {
                format!(
                    "  {STATEROOT} {} (staged)\n",
                    staged["name"].as_str().unwrap_or_default()
                )
            });
            Ok(staged.unwrap_or_default()
                + &real.replace(&format!("  {booted}"), &format!("* {booted}")))
        }
        ["admin", "deploy", "--stage", rest @ ..] => {
            let (checksum, is_locked) = (
                rest.last().context("no commit is named")?,
                rest.contains(&"--lock-finalization"),
            );
            let name = format!("{checksum}.{STAGED_SERIAL}");
            if node.staged().is_none_or(|staged| staged["name"] != name) {
                node.unstage()?;
                let _ = fs::remove_dir_all(node.deployment(&name));
                node.repository(&["checkout", checksum])
                    .arg(node.deployment(&name))
                    .run()?;
            }
            let later: Vec<&str> = ["deploy"]
                .into_iter()
                .chain(
                    rest.iter()
                        .copied()
                        .filter(|arg| *arg != "--lock-finalization"),
                )
                .collect();
            fs::create_dir_all(node.0.join("root/run/ostree"))?;
            if is_locked {
                fs::write(node.0.join(LOCKED), "")?;
            }
            fs::write(
                node.0.join("staged"),
                json!({"name": name, "args": later}).to_string(),
            )?;
            fs::rename(node.0.join("staged"), node.0.join(STAGED))
                .map(|()| String::new())
                .map_err(Into::into)
        }
        ["admin", "undeploy", "0"] if node.staged().is_some() => {
            node.unstage().map(|()| String::new())
        }
        // The imitated staging has only the lock file, whatever this machine's ostree has.
        ["admin", "lock-finalization", ..] => {
            bail!("Unknown \"admin\" subcommand \"lock-finalization\"")
        }
        // As on a booted host, where /var is a mount of its own.
        ["commit", rest @ ..] if rest.contains(&"--consume") => {
            bail!("Commit regfile (adopt): Invalid cross-device link")
        }
        ["admin", rest @ ..] => node.admin(rest).run(),
        _ => node.repository(args).run(),
    }
}

/// `masked`, `loaded` or `not-found`.
pub fn load_state(node: &Path, unit: &str) -> &'static str {
    let files =
        ["etc", "usr/lib"].map(|top| node.join(format!("root/{top}/systemd/system/{unit}")));
    match files.iter().find(|file| file.is_symlink() || file.exists()) {
        Some(file) if fs::read_link(file).is_ok_and(|target| target == Path::new("/dev/null")) => {
            "masked"
        }
        Some(_) => "loaded",
        None => "not-found",
    }
}

/// Every unit that is loaded is active, unless its file starts `/bin/false`.
fn systemctl(node: &Path, args: &[&str]) -> Result<String> {
    let own = |unit: &str| node.join("root/etc/systemd/system").join(unit);
    let is_active = |unit: &str| {
        load_state(node, unit) == "loaded"
            && !fs::read_to_string(own(unit))
                .unwrap_or_default()
                .contains("/bin/false")
    };
    match args {
        ["show", _, units @ ..] => {
            let show = |unit: &&str| {
                let is_active = if *unit == "sysinit.target" {
                    node.join("root/run/up").exists()
                } else {
                    is_active(unit)
                };
                let active = if is_active { "active" } else { "inactive" };
                format!(
                    "LoadState={}\nActiveState={active}\n",
                    load_state(node, unit)
                )
            };
            return Ok(units.iter().map(show).collect::<Vec<_>>().join("\n"));
        }
        ["reload" | "restart", unit] => ensure!(
            is_active(unit),
            "Failed to {} {unit}: the unit is {} and does not start.",
            args[0],
            load_state(node, unit)
        ),
        ["mask", "--now", units @ ..] => units
            .iter()
            .try_for_each(|unit| symlink("/dev/null", own(unit)))?,
        ["start", "--no-block", _] => fs::write(node.join("root/run/start-guard"), "")?,
        ["reboot"] => fs::write(node.join("root/run/reboot"), "")?,
        ["daemon-reload"] => {}
        _ => bail!("the lab's systemctl does not know `{}`", args.join(" ")),
    }
    Ok(String::new())
}
