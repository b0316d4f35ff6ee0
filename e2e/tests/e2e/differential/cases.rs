//! What the base and the node have of their own, and the configs that are drawn to meet it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use anyhow::Result;
use laminate_e2e::node::Machine;
use laminate_e2e::{Lab, Layer, Random, Run, data_url, merge, tools};
use serde_json::{Value, json};

const VENDOR_UNITS: [(&str, &str); 6] = [
    (
        "clock-a.service",
        "WantedBy=multi-user.target\nAlias=clock.service",
    ),
    (
        "clock-b.service",
        "WantedBy=multi-user.target\nAlias=clock.service",
    ),
    (
        "getty@.service",
        "WantedBy=multi-user.target\nDefaultInstance=one",
    ),
    (
        "pair.service",
        "RequiredBy=multi-user.target\nAlso=pair.timer",
    ),
    ("pair.timer", "WantedBy=timers.target"),
    ("share-server.service", "WantedBy=multi-user.target"),
];
const LINKS: [(&str, &str); 7] = [
    ("/etc/site/current", "vendor.d"),
    ("/etc/site/link.conf", "vendor.conf"),
    (
        "/etc/systemd/system/clock.service",
        "/usr/lib/systemd/system/clock-a.service",
    ),
    (
        "/etc/systemd/system/multi-user.target.wants/clock-a.service",
        "/usr/lib/systemd/system/clock-a.service",
    ),
    (
        "/etc/systemd/system/multi-user.target.wants/getty@one.service",
        "/usr/lib/systemd/system/getty@.service",
    ),
    (
        "/usr/lib/systemd/system/shared.service",
        "share-server.service",
    ),
    (
        "/usr/lib/systemd/system/timers.target.wants/pair.timer",
        "../pair.timer",
    ),
];

/// New paths, the base's, the node's, and some behind a link. No two are the same on the host.
const FILES: [&str; 14] = [
    "/etc/site/new.conf",
    "/etc/site/new/deep/a",
    "/etc/site/vendor.conf",
    "/etc/site/link.conf",
    "/etc/site/current/a",
    "/etc/site/own.conf",
    "/etc/site/own.d/a",
    "/etc/site/empty/a",
    "/home/core/.config/site/a",
    "/opt/site/a",
    "/usr/local/bin/own",
    "/usr/share/site/vendor",
    "/var/lib/site/a",
    "/var/lib/site/new/a",
];
const DIRECTORIES: [&str; 6] = [
    "/etc/site/new",
    "/etc/site/vendor.d",
    "/etc/site/own.d",
    "/opt/site",
    "/var/lib/site",
    "/var/lib/site/new",
];
const LINK_PATHS: [&str; 4] = [
    "/etc/site/new.link",
    "/etc/site/own.link",
    "/usr/local/bin/link",
    "/var/lib/site/link",
];
const UNITS: [&str; 9] = [
    "chronyd.service",
    "clock-a.service",
    "clock-b.service",
    "getty@.service",
    "getty@two.service",
    "pair.service",
    "share-server.service",
    "shared.service",
    "sshd.service",
];

pub fn push_base(lab: &Lab) -> Result<String> {
    let mut layer = Layer::default()
        .dir("/etc/site/vendor.d", 0o750)
        .file("/etc/site/vendor.conf", 0o640, "vendor")
        .file("/usr/share/site/vendor", 0o755, "vendor");
    for (name, install) in VENDOR_UNITS {
        let path = format!("/usr/lib/systemd/system/{name}");
        layer = layer.file(&path, 0o644, format!("[Install]\n{install}\n"));
    }
    for (path, target) in LINKS {
        layer = layer.link(path, target);
    }

    let tree = lab.sandbox.dir().join("furnished");
    let archive = layer.archive(&tree)?;

    // A layer of the lab's is all root's, so these are added again with another owner.
    tools::command("tar")
        .args([
            "--append",
            "--owner=1000",
            "--group=10",
            "--numeric-owner",
            "--file",
        ])
        .arg(&archive)
        .arg("--directory")
        .arg(&tree)
        .args(["etc/site/vendor.conf", "etc/site/vendor.d"])
        .run()?;

    let tag = lab.registry.reference("os/furnished:1");
    lab.registry.push_archive(&lab.base.pinned, &archive, &tag)
}

pub fn furnish(node: &Machine) -> Result<()> {
    for directory in [
        "/etc/site/own.d",
        "/etc/site/empty",
        "/var/home/core",
        "/var/lib/site",
        "/var/usrlocal/bin",
    ] {
        fs::create_dir_all(node.path(directory))?;
    }
    for file in [
        "/etc/site/own.conf",
        "/etc/site/own.d/kept",
        "/var/usrlocal/bin/own",
    ] {
        fs::write(node.path(file), "the node's")?;
    }
    symlink("own.conf", node.path("/etc/site/own.link"))?;

    chown(node.path("/var/home/core"), Some(1000), Some(1000))?;
    give_away(&node.path("/etc/site/own.conf"), 0o600)?;
    give_away(&node.path("/etc/site/own.d"), 0o710)?;
    give_away(&node.path("/etc/site/empty"), 0o750)?;
    give_away(&node.path("/var/lib/site"), 0o770)?;

    let link = node.path("/etc/systemd/system/multi-user.target.wants/sshd.service");
    Ok(symlink("/usr/lib/systemd/system/sshd.service", link)?)
}

fn give_away(path: &Path, mode: u32) -> Result<()> {
    chown(path, Some(7), Some(8))?;

    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}

/// An Ignition config of spec 3.3, the newest that Debian's Ignition reads.
pub fn draw(random: &mut Random) -> Value {
    json!({
        "ignition": {"version": "3.3.0"},
        "storage": {
            "files": some(random, &FILES, 4, file),
            "directories": some(random, &DIRECTORIES, 2, directory),
            "links": some(random, &LINK_PATHS, 1, link),
        },
        "systemd": {"units": some(random, &UNITS, 2, unit)},
    })
}

/// What a config leaves out of a directory comes from the base, or else is the default. Ignition
/// would take it from the node.
pub fn with_defaults(config: &Value) -> Value {
    let mut config = config.clone();

    for directory in config["storage"]["directories"].as_array_mut().unwrap() {
        if directory["path"] != "/etc/site/vendor.d" {
            let mut whole = json!({"mode": 0o755, "user": {"id": 0}, "group": {"id": 0}});
            merge(&mut whole, directory);
            *directory = whole;
        }
    }
    config
}

fn some(
    random: &mut Random,
    all: &[&str],
    count: usize,
    make: fn(&mut Random, &str) -> Value,
) -> Vec<Value> {
    let mut left = all.to_vec();

    let mut made = Vec::new();
    for _ in 0..count {
        let name = random.take(&mut left);
        made.push(make(random, name));
    }
    made
}

fn file(random: &mut Random, path: &str) -> Value {
    let contents = json!({"source": data_url(format!("text {}", random.below(100)))});
    let mut file = json!({"path": path, "overwrite": true, "contents": contents});

    set_mode_and_owner(random, &mut file, &[0o600, 0o644, 0o755]);
    file
}

fn directory(random: &mut Random, path: &str) -> Value {
    let mut directory = json!({"path": path});

    set_mode_and_owner(random, &mut directory, &[0o700, 0o755]);
    directory
}

fn link(random: &mut Random, path: &str) -> Value {
    let target = random.take(&mut vec!["nowhere", "/etc/site/vendor.conf"]);

    json!({"path": path, "overwrite": true, "target": target})
}

fn set_mode_and_owner(random: &mut Random, entry: &mut Value, modes: &[u32]) {
    if random.one_in(2) {
        entry["mode"] = json!(modes[random.below(modes.len())]);
    }
    if random.one_in(3) {
        entry["user"] = json!({"id": 1000});
    }
    if random.one_in(3) {
        entry["group"] = json!({"id": 5});
    }
}

fn unit(random: &mut Random, name: &str) -> Value {
    let contents = "[Install]\nWantedBy=timers.target\n";
    let dropin = json!({"name": "a.conf", "contents": "[Install]\nWantedBy=other.target\n"});
    let has_own_file = !matches!(name, "getty@.service" | "shared.service");

    match random.below(6) {
        0 | 1 => json!({"name": name, "enabled": false}),
        2 if has_own_file => json!({"name": name, "mask": true}),
        // No layer knows of the node's own link to sshd.
        3 if has_own_file && name != "sshd.service" => {
            json!({"name": name, "enabled": true, "contents": contents})
        }
        4 if has_own_file => json!({"name": name, "enabled": true, "dropins": [dropin]}),
        _ => json!({"name": name, "enabled": true}),
    }
}
