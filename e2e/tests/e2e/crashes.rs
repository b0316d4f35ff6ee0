//! Faults at random moments: a killed daemon and power cuts on one node, and a short run of the
//! lab's `chaos`. The seeds are fixed, so the same faults come every time.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use laminate_e2e::node::Machine;
use laminate_e2e::{Lab, Random, chaos, wait_until};
use serde_json::{Value, json};

use crate::{file, ignition, live, roll_out};

/// It has no disruption rule, so a change to it reboots the node.
const REBOOT_PATH: &str = "/etc/cold";

/// In some revisions a file, and in others the directory of `INNER_PATH`.
const FILE_OR_DIRECTORY: &str = "/etc/live/a";
const INNER_PATH: &str = "/etc/live/a/inner";

const PATHS: [&str; 6] = [
    "/etc/chrony.conf",
    FILE_OR_DIRECTORY,
    "/etc/live/b",
    "/usr/local/bin/x",
    "/opt/app/y",
    REBOOT_PATH,
];

/// What is at each path, in the words of `describe`.
type Tree = BTreeMap<&'static str, String>;

/// A MachineConfig's entries, and the tree that they should give.
struct Revision {
    files: Vec<Value>,
    links: Vec<Value>,
    expected: Tree,
}

#[test]
fn random_revisions_with_kills_and_power_cuts_leave_the_node_equal_to_its_image() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let live_paths = ["/etc/chrony.conf", "/etc/live", "/usr/local", "/opt"];
    lab.take_over(live(&live_paths))?;
    let node = &lab.nodes()[0];
    let base = read_tree(node);

    let mut random = Random(7);
    let mut faults_struck = 0;
    let mut reboot_text = None;
    for round in 0..24 {
        if random.below(3) == 0 {
            reboot_text = match round % 2 {
                0 => Some(format!("cold{round}")),
                _ => None,
            };
        }
        let revision = Revision::random(&mut random, &base, reboot_text.as_deref());

        let steps_to_fault = random.below(30) as u32;
        let cuts_power = random.below(2) == 0;
        node.arm(steps_to_fault, cuts_power)?;
        roll_out(&lab, &revision.machine_config())?;
        if node.disarm() {
            faults_struck += 1;
        }

        if random.below(4) == 0 {
            let is_clean = random.below(2) == 0;
            node.reboot(is_clean)?;
        }
        wait_until("the node to be up", || {
            Ok(node.is_up() && !node.sysroot.0.join("power-cut").exists())
        })?;

        let found = read_tree(node);
        assert_eq!(found, revision.expected, "round {round}\n{}", lab.logs());
        let current_image = lab.annotation("node-1", "mco/currentImage")?;
        assert_eq!(current_image, lab.history()?[0]["image"]);
    }

    assert!(faults_struck >= 8, "only {faults_struck} faults struck");
    Ok(())
}

impl Revision {
    /// `reboot_text` is what `REBOOT_PATH` holds, if it exists.
    fn random(random: &mut Random, base: &Tree, reboot_text: Option<&str>) -> Self {
        let mut revision = Self {
            files: Vec::new(),
            links: Vec::new(),
            expected: base.clone(),
        };

        for mut path in PATHS {
            if path == FILE_OR_DIRECTORY && random.below(2) == 0 {
                path = INNER_PATH;
            }
            let text = format!("v{}", random.below(3));
            let mode = [0o600, 0o755][random.below(2)];
            let uid = random.below(2);
            let kind = random.below(4);

            if path == REBOOT_PATH {
                if let Some(text) = reboot_text {
                    revision.add_file(path, text, 0o644, 0);
                }
                continue;
            }
            match kind {
                0 => {} // As in the base.
                1 => revision.add_link(path, &text),
                _ => revision.add_file(path, &text, mode, uid),
            }
        }
        revision
    }

    fn add_file(&mut self, path: &'static str, text: &str, mode: u32, uid: usize) {
        let mut entry = file(path, text, mode);
        entry["user"] = json!({"id": uid});

        self.files.push(entry);
        self.expected.insert(path, format!("{text} {mode:o} {uid}"));
    }

    fn add_link(&mut self, path: &'static str, target: &str) {
        self.links.push(json!({"path": path, "target": target}));
        self.expected.insert(path, format!("-> {target}"));
    }

    fn machine_config(&self) -> Value {
        let storage = json!({"files": self.files, "links": self.links});
        ignition("50-a", json!({"storage": storage}))
    }
}

fn read_tree(node: &Machine) -> Tree {
    let paths = PATHS.into_iter().chain([INNER_PATH]);
    paths.map(|path| (path, describe(node, path))).collect()
}

/// A link's target, or a file's text, mode and owner. Anything else is the empty string.
fn describe(node: &Machine, path: &str) -> String {
    if let Ok(target) = fs::read_link(node.path(path)) {
        return format!("-> {}", target.display());
    }

    match node.path(path).metadata() {
        Ok(metadata) if metadata.is_file() => {
            let text = node.text(path).unwrap();
            let mode = metadata.mode() & 0o7777;
            format!("{text} {mode:o} {}", metadata.uid())
        }
        _ => String::new(),
    }
}

#[test]
fn a_short_run_of_chaos_breaks_no_invariant() -> Result<()> {
    let injected = chaos::run(1, chaos::FAULTS.len(), &|_| {})?;

    assert_eq!(injected, chaos::FAULTS.len());
    Ok(())
}
