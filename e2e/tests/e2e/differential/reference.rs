//! What Ignition and systemctl make of a config, on a copy of a node's tree.
//!
//! `ignition-apply` is made to run in a container, and gets one that can write only to that copy.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use laminate_e2e::objects::{items, text};
use laminate_e2e::{Run, Sandbox, tools};
use serde_json::Value;

use super::listing::{Listing, PLACES};

/// One program, which goes by the name that it is called by.
const IGNITION: &str = "/usr/lib/dracut/modules.d/30ignition/ignition";
/// What the two tools need of the tree, beside the places that are compared.
const SURROUNDINGS: [&str; 4] = ["/home", "/opt", "/usr/lib/systemd", "/usr/local"];

pub struct Reference {
    sandbox: Sandbox,
    container: String,
    work: PathBuf,
}

impl Reference {
    pub fn new(sandbox: &Sandbox) -> Result<Self> {
        let work = sandbox.subdir("reference/work")?;
        symlink(IGNITION, work.join("ignition-apply"))?;

        // Unless it is told these, buildah tries to raise them.
        let mut from = buildah(sandbox);
        from.args([
            "from",
            "--ulimit=nofile=1024:1024",
            "--ulimit=nproc=1024:1024",
            "scratch",
        ]);

        Ok(Self {
            container: from.run()?,
            sandbox: sandbox.clone(),
            work,
        })
    }

    pub fn apply(&self, node: &Path, config: &Value) -> Result<Listing> {
        let root = self.copy(node)?;

        // Ignition leaves enabling to a preset, which the first boot gives to systemctl.
        let mut files_alone = config.clone();
        for unit in files_alone["systemd"]["units"].as_array_mut().unwrap() {
            unit.as_object_mut().unwrap().remove("enabled");
        }
        self.run_ignition(&files_alone)?;

        let units = items(&config["systemd"]["units"]);
        for (verb, is_enabled) in [("disable", false), ("enable", true)] {
            for unit in units.iter().filter(|unit| unit["enabled"] == is_enabled) {
                // New contents drop the links of the old.
                let is_new = is_enabled && unit["contents"].is_string();
                let verb = if is_new { "reenable" } else { verb };

                // Where it refuses, laminate must leave the links as it does.
                let mut systemctl = tools::command("systemctl");
                systemctl.arg("--root").arg(&root);
                systemctl.args([verb, text(&unit["name"])]).outcome()?;
            }
        }

        Listing::of(&root)
    }

    fn copy(&self, node: &Path) -> Result<PathBuf> {
        let root = self.work.join("root");
        if root.exists() {
            fs::remove_dir_all(&root)?;
        }

        for place in PLACES.iter().chain(&SURROUNDINGS) {
            let copy = root.join(&place[1..]);
            fs::create_dir_all(copy.parent().unwrap())?;

            // Those at the top are links, through which the node's root leads to its deployment.
            match *place {
                "/home" | "/opt" => symlink(format!("var{place}"), copy)?,
                _ => drop(
                    tools::command("cp")
                        .arg("-a")
                        .arg(node.join(&place[1..]))
                        .arg(copy)
                        .run()?,
                ),
            }
        }
        Ok(root)
    }

    fn run_ignition(&self, config: &Value) -> Result<()> {
        fs::write(self.work.join("config.ign"), config.to_string())?;

        let mut run = buildah(&self.sandbox);
        run.args(["run", "--isolation=chroot", "--network=host"]);
        for libraries in ["/usr", "/lib", "/lib64"]
            .into_iter()
            .filter(|path| Path::new(path).exists())
        {
            run.arg(format!("--volume={libraries}:{libraries}:ro"));
        }
        run.arg(format!("--volume={}:/work", self.work.display()));

        run.args([&self.container, "/work/ignition-apply", "--offline"]);
        run.args(["--root=/work/root", "/work/config.ign"]).run()?;
        Ok(())
    }
}

fn buildah(sandbox: &Sandbox) -> Command {
    let storage = sandbox.dir().join("reference");

    let mut buildah = sandbox.command("buildah");
    buildah.arg("--root").arg(storage.join("root"));
    buildah.arg("--runroot").arg(storage.join("run"));
    buildah.arg("--storage-driver=vfs");
    buildah
}
