use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use laminate_e2e::{Lab, Random, chaos};
use serde_json::json;

use crate::{file, ignition, live};

/// The last has no rule, and so reboots. The second is a file or a directory by turns.
const PATHS: [&str; 6] = [
    "/etc/chrony.conf",
    "/etc/live/a",
    "/etc/live/b",
    "/usr/local/bin/x",
    "/opt/app/y",
    "/etc/cold",
];

#[test]
fn random_revisions_with_kills_and_power_cuts_leave_the_node_equal_to_its_image() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.take_over(live(&[
        "/etc/chrony.conf",
        "/etc/live",
        "/usr/local",
        "/opt",
    ]))?;
    let (node, mut random, mut struck) = (&lab.nodes()[0], Random(7), 0);
    let describe = |path: &str| match (fs::read_link(node.path(path)), node.path(path).metadata()) {
        (Ok(target), _) => format!("-> {}", target.display()),
        (_, Ok(metadata)) if metadata.is_file() => {
            format!(
                "{} {:o} {}",
                node.text(path).unwrap(),
                metadata.mode() & 0o7777,
                metadata.uid()
            )
        }
        _ => String::new(),
    };
    let base: BTreeMap<String, String> = PATHS
        .iter()
        .chain(&["/etc/live/a/inner"])
        .map(|path| (path.to_string(), describe(path)))
        .collect();
    let mut cold = None;
    for round in 0..24 {
        let (mut expected, mut files, mut links) = (base.clone(), Vec::new(), Vec::new());
        cold = if random.below(3) == 0 {
            Some(format!("cold{round}")).filter(|_| round % 2 == 0)
        } else {
            cold
        };
        for path in PATHS {
            let path = if path == "/etc/live/a" && random.below(2) == 0 {
                "/etc/live/a/inner"
            } else {
                path
            };
            let (text, mode, uid) = (
                format!("v{}", random.below(3)),
                [0o600, 0o755][random.below(2)],
                random.below(2),
            );
            let (text, mode, uid) = match (path, &cold, random.below(4)) {
                ("/etc/cold", Some(text), _) => (text.clone(), 0o644, 0),
                ("/etc/cold", None, _) | (_, _, 0) => continue,
                (_, _, 1) => {
                    expected.insert(path.into(), format!("-> {text}"));
                    links.push(json!({"path": path, "target": text}));
                    continue;
                }
                _ => (text, mode, uid),
            };
            expected.insert(path.into(), format!("{text} {mode:o} {uid}"));
            files.push(file(path, &text, mode));
            files.last_mut().unwrap()["user"] = json!({"id": uid});
        }
        node.arm(random.below(30) as u32, random.below(2) == 0)?;
        lab.api.apply(
            "machineconfigs",
            &ignition("50-a", json!({"storage": {"files": files, "links": links}})),
        )?;
        lab.settle("worker")?;
        struck += usize::from(node.disarm());
        if random.below(4) == 0 {
            node.reboot(random.below(2) == 0)?;
        }
        laminate_e2e::wait_until("the node to be up", || {
            Ok(node.is_up() && !node.sysroot.0.join("power-cut").exists())
        })?;
        assert_eq!(
            expected
                .keys()
                .map(|path| (path.clone(), describe(path)))
                .collect::<BTreeMap<_, _>>(),
            expected,
            "round {round}\n{}",
            lab.logs()
        );
        assert_eq!(
            lab.annotation("node-1", "mco/currentImage")?,
            lab.history()?[0]["image"]
        );
    }
    assert!(struck >= 8, "only {struck} faults struck");
    Ok(())
}

#[test]
fn a_short_run_of_chaos_breaks_no_invariant() -> Result<()> {
    assert_eq!(
        chaos::run(1, chaos::FAULTS.len(), &|_| {})?,
        chaos::FAULTS.len()
    );
    Ok(())
}
