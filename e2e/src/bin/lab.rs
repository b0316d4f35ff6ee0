//! Starts and stops the lab, and runs what is too slow or too loud for a test.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use laminate_e2e::{
    Lab, Options, Sandbox, bench, chaos, cluster, process, story, tools, vm, wait_for, wait_until,
};

const USAGE: &str =
    "usage: lab up | down | demo | bench [GROUP…] | chaos SEED FAULTS | cluster TREES
  | node TREES GUEST [STEP…] | coreos TREES DISK BASE [STEP…] | held-node TREES LAB STEP…";

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let directory = std::env::var_os("LAB_DIR").map_or_else(
        || Ok(tools::repository().join("target/lab")),
        std::path::absolute,
    )?;
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["up"] => up(&directory),
        ["serve"] => serve(&directory),
        ["down"] => down(&directory),
        ["demo"] => {
            println!("Starting etcd, kube-apiserver, a registry, the controller and three nodes.");
            story::tell(&Lab::with_nodes(3)?, &|line| println!("{line}"))
        }
        ["chaos", seed, faults] => {
            chaos::run(seed.parse()?, faults.parse()?, &|line| println!("{line}")).map(drop)
        }
        ["bench", ref groups @ ..] => bench::run(groups),
        ["cluster", trees] => {
            cluster::run(&std::path::absolute(trees)?, &|line| println!("{line}"))
        }
        ["node", trees, guest, ref steps @ ..] => {
            vm::run(Path::new(trees), &vm::Disk::Assembled(guest.into()), steps)
        }
        ["coreos", trees, disk, base, ref steps @ ..] => vm::run(
            Path::new(trees),
            &vm::Disk::CoreOs {
                qcow2: disk.into(),
                base: base.to_owned(),
            },
            steps,
        ),
        ["held-node", trees, lab, ref steps @ ..] => {
            vm::run_in_held(Path::new(trees), Path::new(lab), steps)
        }
        _ => bail!(USAGE),
    }
}

/// The process that serves the lab in `directory`, if it still runs.
fn server(directory: &Path) -> Option<String> {
    let pid = fs::read_to_string(directory.join("pid")).ok()?;
    fs::read(format!("/proc/{pid}/cmdline"))
        .ok()?
        .ends_with(b"lab\0serve\0")
        .then_some(pid)
}

fn up(directory: &Path) -> Result<()> {
    if server(directory).is_none() {
        down(directory)?;
        let log_path = directory.with_extension("log");
        let log = fs::create_dir_all(directory.parent().unwrap_or(directory))
            .and_then(|()| fs::File::create(&log_path))?;
        let mut serve = Command::new("setsid");
        let mut child = serve
            .arg(std::env::current_exe()?)
            .arg("serve")
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()?;
        wait_until("the lab to start", || {
            Ok(directory.join("env").exists() || child.try_wait()?.is_some())
        })?;
        ensure!(
            directory.join("env").exists(),
            "the lab did not start:\n{}",
            fs::read_to_string(&log_path)?
        );
    }
    println!(
        "The lab is up. Enter it with: . {}",
        directory.join("env").display()
    );
    Ok(())
}

fn serve(directory: &Path) -> Result<()> {
    let sandbox = Sandbox::at(directory)?;
    sandbox.write("pid", std::process::id().to_string())?;
    let lab = Lab::start(Options {
        oc_api: true,
        sandbox: Some(sandbox.clone()),
        ..Options::default()
    })?;
    let bin = sandbox.subdir("bin")?;
    for name in ["laminate", "kubectl-laminate"] {
        symlink(tools::laminate()?, bin.join(name))?;
    }
    for name in ["kubectl", "oc", "crane"] {
        symlink(tools::find(name)?, bin.join(name))?;
    }
    let quoted =
        |value: PathBuf| format!("'{}'", value.display().to_string().replace('\'', "'\\''"));
    let exports = [
        ("KUBECONFIG", quoted(lab.plane.kubeconfig.clone())),
        (
            "KUBECACHEDIR",
            quoted(sandbox.dir().join("home/.kube/cache")),
        ),
        ("PATH", format!("{}:\"$PATH\"", quoted(bin))),
        ("LAB_REGISTRY", lab.registry.host.clone()),
        ("LAB_BASE", lab.base.reference.clone()),
        ("LAB_NODES", quoted(sandbox.dir().join("nodes"))),
    ];
    let written = sandbox.write(
        "env.new",
        exports
            .map(|(name, value)| format!("export {name}={value}\n"))
            .concat(),
    )?;
    fs::rename(written, directory.join("env"))?;
    loop {
        std::thread::park();
    }
}

/// The sandbox's janitor ends the lab's processes and removes its directory once the server is gone.
fn down(directory: &Path) -> Result<()> {
    match server(directory) {
        Some(pid) => process::send("TERM", &pid)?,
        // What is left of a lab that the machine's shutdown ended.
        None if directory.join("pid").exists() => {
            fs::remove_dir_all(directory).context("removing the old lab")?
        }
        None => ensure!(
            !directory.exists(),
            "{} exists and is not a lab; set LAB_DIR to a new directory",
            directory.display()
        ),
    }
    let _ = fs::remove_file(directory.with_extension("log"));
    wait_for("the lab to end", || {
        if directory.exists() {
            bail!("{} is still there", directory.display())
        } else {
            Ok(())
        }
    })
}
