//! What a lab node has for `systemctl`, and for the parts of `ostree` that need a booted host.
//!
//! This runs in the `stand-in` program, as a child of the daemon or of a guard. It shares nothing
//! with the lab but the files in the node's directory, which are named here.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::sysroot::{LOCKED, STAGED, STATEROOT, Sysroot};
use crate::objects::text;
use crate::{Run, process, wait_until};

/// The variable that names the node's directory.
pub const NODE: &str = "LAB_NODE";

pub(super) const COMMAND_LOG: &str = "commands.log";
/// Holds a count of steps, and `kill` or `cut`.
pub(super) const FAULT: &str = "fault";
/// While this exists, no staging ends.
pub(super) const SLOW_STAGING: &str = "slow-staging";
/// While this exists, each staging fails.
pub(super) const FAILING_STAGING: &str = "failing-staging";
pub(super) const POWER_CUT: &str = "power-cut";
pub(super) const REBOOT_REQUEST: &str = "root/run/reboot";
pub(super) const GUARD_REQUEST: &str = "root/run/start-guard";
/// Exists once the early part of the boot is over.
pub(super) const IS_UP: &str = "root/run/up";

/// Real deployments count up from 0.
const STAGED_SERIAL: u32 = 99;
const LOCK_FLAG: &str = "--lock-finalization";

/// Returns what to print.
pub fn run(program: &str, args: &[String]) -> Result<String> {
    let dir = std::env::var_os(NODE).context("this is for lab nodes only")?;
    let node = Sysroot(dir.into());

    let mut args: Vec<&str> = args.iter().map(String::as_str).collect();
    args.retain(|arg| !is_ignored(arg));
    log_command(&node.0, program, &args)?;

    // Each command is two steps, so that a fault can strike before or after it acts.
    count_step(&node.0)?;
    let output = match program {
        "ostree" => ostree(&node, &args),
        _ => systemctl(&node.0, &args),
    };
    count_step(&node.0)?;

    output
}

/// The stand-ins work on their own node, whatever they are told.
fn is_ignored(arg: &str) -> bool {
    arg == "--" || arg.starts_with("--sysroot=") || arg.starts_with("--repo=")
}

fn log_command(node: &Path, program: &str, args: &[&str]) -> Result<()> {
    let line = format!("{program} {}\n", args.join(" "));

    let path = node.join(COMMAND_LOG);
    let mut log = File::options().create(true).append(true).open(path)?;
    Ok(log.write_all(line.as_bytes())?)
}

/// Brings an armed fault one step nearer, or lets it strike.
fn count_step(node: &Path) -> Result<()> {
    let fault = fs::read_to_string(node.join(FAULT)).unwrap_or_default();
    let Some((steps, kind)) = fault.split_once(' ') else {
        return Ok(());
    };

    let steps: u32 = steps.parse()?;
    if steps > 0 {
        fs::write(node.join(FAULT), format!("{} {kind}", steps - 1))?;
        return Ok(());
    }

    if kind == "cut" {
        fs::write(node.join(POWER_CUT), "")?;
    }
    fs::remove_file(node.join(FAULT))?;
    kill_caller(node)
}

/// Kills this process's own group: the daemon or the guard, and its children. The lab is told
/// first, so that it takes this for no crash.
fn kill_caller(node: &Path) -> Result<()> {
    let sandbox = node.join("../..");
    let struck = sandbox.join(process::STRUCK);
    fs::create_dir_all(&struck)?;
    fs::write(struck.join(own_process_group()?), "")?;

    process::send("KILL", "0")
}

/// Reads `PID (NAME) STATE PARENT GROUP …`.
fn own_process_group() -> Result<String> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let (_, fields) = stat.rsplit_once(") ").context("stat has no name")?;
    let group = fields.split(' ').nth(2).context("stat has no group")?;

    Ok(group.to_owned())
}

fn ostree(node: &Sysroot, args: &[&str]) -> Result<String> {
    match args {
        ["admin", "status"] => status(node),
        ["admin", "deploy", "--stage", rest @ ..] => {
            stage(node, rest)?;
            Ok(String::new())
        }
        ["admin", "undeploy", "0"] if node.staged().is_some() => {
            node.unstage()?;
            Ok(String::new())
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

/// The real status, with what only a booted host knows: what is booted, and what is staged.
fn status(node: &Sysroot) -> Result<String> {
    let booted = format!("{STATEROOT} {}", node.booted()?);
    let real = node.admin(&["status"]).run()?;
    let marked = real.replace(&format!("  {booted}"), &format!("* {booted}"));

    let Some(staged) = node.staged() else {
        return Ok(marked);
    };
    let name = text(&staged["name"]);
    Ok(format!("  {STATEROOT} {name} (staged)\n{marked}"))
}

/// Checks the commit out, and keeps the command that a clean shutdown will deploy it with.
fn stage(node: &Sysroot, args: &[&str]) -> Result<()> {
    let checksum = args.last().context("no commit is named")?;
    let name = format!("{checksum}.{STAGED_SERIAL}");

    wait_until("the lab to let the staging go on", || {
        Ok(!node.0.join(SLOW_STAGING).exists())
    })?;

    if node.0.join(FAILING_STAGING).exists() {
        bail!("the lab makes this staging fail");
    }

    let is_checked_out = node.staged().is_some_and(|staged| staged["name"] == name);
    if !is_checked_out {
        let tree = node.deployment(&name);
        node.unstage()?;
        let _ = fs::remove_dir_all(&tree);
        node.repository(&["checkout", checksum]).arg(tree).run()?;
    }

    fs::create_dir_all(node.0.join("root/run/ostree"))?;
    if args.contains(&LOCK_FLAG) {
        fs::write(node.0.join(LOCKED), "")?;
    }

    let mut deploy = vec!["deploy"];
    deploy.extend(args.iter().filter(|arg| **arg != LOCK_FLAG));

    let draft = node.0.join("staged");
    fs::write(&draft, json!({"name": name, "args": deploy}).to_string())?;
    Ok(fs::rename(draft, node.0.join(STAGED))?)
}

fn systemctl(node: &Path, args: &[&str]) -> Result<String> {
    match args {
        ["show", _properties, units @ ..] => {
            let shown: Vec<String> = units.iter().map(|unit| show(node, unit)).collect();
            return Ok(shown.join("\n"));
        }
        [
            verb @ ("reload" | "restart" | "reload-or-restart" | "start"),
            unit,
        ] => {
            if !is_active(node, unit) {
                let state = load_state(node, unit);
                bail!("Failed to {verb} {unit}: the unit is {state} and does not start.");
            }
        }
        ["mask", "--now", units @ ..] => {
            for unit in units {
                symlink("/dev/null", unit_file(node, "etc", unit))?;
            }
        }
        ["start", "--no-block", _guard] => fs::write(node.join(GUARD_REQUEST), "")?,
        ["reboot"] => fs::write(node.join(REBOOT_REQUEST), "")?,
        ["daemon-reload"] | ["stop" | "reset-failed", _] => {}
        _ => bail!("the lab's systemctl does not know `{}`", args.join(" ")),
    }

    Ok(String::new())
}

fn show(node: &Path, unit: &str) -> String {
    let is_active = match unit {
        "sysinit.target" => node.join(IS_UP).exists(),
        _ => is_active(node, unit),
    };

    let load_state = load_state(node, unit);
    let active_state = if is_active { "active" } else { "inactive" };
    format!("LoadState={load_state}\nActiveState={active_state}\n")
}

/// Every unit that is loaded is active, unless its file starts `/bin/false`.
fn is_active(node: &Path, unit: &str) -> bool {
    let contents = fs::read_to_string(unit_file(node, "etc", unit)).unwrap_or_default();

    load_state(node, unit) == "loaded" && !contents.contains("/bin/false")
}

/// `masked`, `loaded` or `not-found`.
pub fn load_state(node: &Path, unit: &str) -> &'static str {
    for top in ["etc", "usr/lib"] {
        let file = unit_file(node, top, unit);

        if fs::read_link(&file).is_ok_and(|target| target == Path::new("/dev/null")) {
            return "masked";
        }
        if file.is_symlink() || file.exists() {
            return "loaded";
        }
    }

    "not-found"
}

fn unit_file(node: &Path, top: &str, unit: &str) -> PathBuf {
    node.join(format!("root/{top}/systemd/system/{unit}"))
}
