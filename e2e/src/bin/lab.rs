//! Starts and stops the lab, and runs what is too slow or too loud for a test.
//!
//! The Makefile calls this. `up` starts a detached `lab serve`, which owns the lab until `down`
//! ends it.

use std::fs;
use std::path::{Path, PathBuf, absolute};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use laminate_e2e::{
    Lab, Options, Sandbox, bench, chaos, cluster, process, story, tools, upgrade, vm, wait_for,
    wait_until,
};

const USAGE: &str = "usage: lab up | down | demo | bench [GROUP…] | chaos SEED FAULTS
  | upgrade RELEASED_BINARY | cluster TREES
  | node TREES GUEST [STEP…] | coreos TREES DISK BASE [STEP…] | held-node TREES LAB STEP…";

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();

    match args[..] {
        ["up"] => up(&lab_dir()?),
        ["serve"] => serve(&lab_dir()?),
        ["down"] => down(&lab_dir()?),
        ["demo"] => {
            say("Starting etcd, kube-apiserver, a registry, the controller and three nodes.");
            story::tell(&Lab::with_nodes(3)?, &say)?;

            say("\nStarting a second cluster, with two pools and a Prometheus.");
            story::staging::tell(&Lab::with_nodes(2)?, &say).map(drop)
        }
        ["chaos", seed, faults] => {
            chaos::run(seed.parse()?, faults.parse()?, &say)?;
            Ok(())
        }
        ["upgrade", released] => upgrade::run(Path::new(released), &say),
        ["bench", ref groups @ ..] => bench::run(groups),
        ["cluster", trees] => cluster::run(&absolute(trees)?, &say),
        ["node", trees, guest, ref steps @ ..] => {
            let disk = vm::Disk::Assembled(guest.into());
            vm::run(Path::new(trees), &disk, steps)
        }
        ["coreos", trees, qcow2, base, ref steps @ ..] => {
            let disk = vm::Disk::CoreOs {
                qcow2: qcow2.into(),
                base: base.to_owned(),
            };
            vm::run(Path::new(trees), &disk, steps)
        }
        ["held-node", trees, lab, ref steps @ ..] => {
            vm::run_in_held(Path::new(trees), Path::new(lab), steps)
        }
        _ => bail!(USAGE),
    }
}

fn say(line: &str) {
    println!("{line}");
}

fn lab_dir() -> Result<PathBuf> {
    match std::env::var_os("LAB_DIR") {
        Some(dir) => Ok(absolute(dir)?),
        None => Ok(tools::repository().join("target/lab")),
    }
}

/// The id of the process that serves the lab in `dir`, if it still runs.
fn server(dir: &Path) -> Option<String> {
    let pid = fs::read_to_string(dir.join("pid")).ok()?;

    // Another process may have that id by now.
    let command_line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    command_line.ends_with(b"lab\0serve\0").then_some(pid)
}

fn up(dir: &Path) -> Result<()> {
    if server(dir).is_none() {
        down(dir)?;
        start_server(dir)?;
    }

    let env_file = dir.join("env");
    println!("The lab is up. Enter it with: . {}", env_file.display());
    Ok(())
}

/// Returns when the server has written `env`.
fn start_server(dir: &Path) -> Result<()> {
    let log_path = dir.with_extension("log");
    fs::create_dir_all(dir.parent().unwrap_or(dir))?;
    let log = fs::File::create(&log_path)?;

    let mut server = Command::new("setsid")
        .arg(std::env::current_exe()?)
        .arg("serve")
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()?;

    let env_file = dir.join("env");
    wait_until("the lab to start", || {
        Ok(env_file.exists() || server.try_wait()?.is_some())
    })?;

    if !env_file.exists() {
        bail!("the lab did not start:\n{}", fs::read_to_string(log_path)?);
    }
    Ok(())
}

fn serve(dir: &Path) -> Result<()> {
    let sandbox = Sandbox::at(dir)?;
    sandbox.write("pid", std::process::id().to_string())?;

    let lab = Lab::start(Options {
        oc_api: true,
        sandbox: Some(sandbox.clone()),
        ..Options::default()
    })?;

    // `up` takes the file as its signal, so it must appear whole.
    let draft = sandbox.write("env.new", lab.exports()?)?;
    fs::rename(draft, dir.join("env"))?;

    loop {
        std::thread::park();
    }
}

/// The sandbox's janitor ends the lab's processes and removes it, once the server is gone.
fn down(dir: &Path) -> Result<()> {
    let shown = dir.display();

    if let Some(pid) = server(dir) {
        process::send("TERM", &pid)?;
    } else if dir.join("pid").exists() {
        // What is left of a lab that the machine's shutdown ended.
        fs::remove_dir_all(dir).context("removing the old lab")?;
    } else if dir.exists() {
        bail!("{shown} exists and is not a lab; set LAB_DIR to a new directory");
    }
    let _ = fs::remove_file(dir.with_extension("log"));

    wait_for("the lab to end", || {
        ensure!(!dir.exists(), "{shown} is still there");
        Ok(())
    })
}
