//! The links that enable and disable units, compared with those of the real `systemctl`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::{Members, base, base_with, facts, flattened, made, made_on, run, tree};
use crate::config::tests::units;
use crate::image::archive;
use crate::image::facts::Shape;
use crate::image::record::Kind;

/// Each link's target, by its path.
type Links = BTreeMap<String, String>;

const UNIT_FILES: [(&str, &str); 6] = [
    ("a.timer", "[Install]\n  WantedBy = timers.target\n"),
    (
        "b.service",
        "[Service]\nWantedBy=no.target\n\
         [Install]\nRequiredBy=x.target \\\n# c\n y.target\nAlias=c.service\nAlso=a.timer\n",
    ),
    (
        "d@.service",
        "[Install]\nWantedBy=multi-user.target w-%i.target\n\
         DefaultInstance=one\nAlias=dd@.service\n",
    ),
    (
        "e.service",
        "[Install]\nWantedBy=gone.target\nWantedBy=\nWantedBy=%N.target\nAlso=e.service\n",
    ),
    (
        "e.service.d/10-more.conf",
        "[Install]\nWantedBy=more.target\n",
    ),
    ("f.service", "-> b.service"),
];

#[test]
fn a_unit_that_exists_nowhere_is_reported() {
    let config = units("a", json!([{"name": "ghost.service", "enabled": true}]));

    let warnings = made(&[config]).unwrap().warnings;

    assert!(
        warnings[0].contains("ghost.service cannot be enabled"),
        "{warnings:?}"
    );
}

#[test]
fn an_alias_stands_for_the_unit_as_a_config_has_it() {
    let base = base_with(&[("/usr/lib/systemd/system/other.service", "-> old.service")]);
    let with = |old| {
        let config = units(
            "a",
            json!([old, {"name": "other.service", "enabled": true}]),
        );
        made_on(&base, &[config]).unwrap()
    };

    let contents = "[Install]\nWantedBy=timers.target\n";
    let replaced = with(json!({"name": "old.service", "contents": contents}));
    let link =
        &replaced.layer.record.entries["/etc/systemd/system/timers.target.wants/old.service"];
    let target = "/etc/systemd/system/old.service".to_owned();
    assert_eq!(link.kind, Kind::Link { target });

    let masked = with(json!({"name": "old.service", "mask": true}));
    assert!(
        masked.warnings[0].contains("masked"),
        "{:?}",
        masked.warnings
    );
}

#[test]
fn an_alias_is_not_taken_from_a_unit_that_stays_enabled() {
    let alias = "/etc/systemd/system/clock.service";
    let base = base_with(&[
        (
            "/usr/lib/systemd/system/a.service",
            "[Install]\nAlias=clock.service\n",
        ),
        (
            "/usr/lib/systemd/system/b.service",
            "[Install]\nAlias=clock.service\n",
        ),
        (alias, "-> /usr/lib/systemd/system/a.service"),
    ]);
    let enable_b = json!({"name": "b.service", "enabled": true});
    let disable_a = json!({"name": "a.service", "enabled": false});

    let contested = made_on(&base, &[units("a", json!([enable_b]))]).unwrap();
    assert!(!contested.layer.record.entries.contains_key(alias));
    assert!(contested.warnings[0].ends_with("disable a.service"));

    let disable_b = json!({"name": "b.service", "enabled": false});
    let left_alone = made_on(&base, &[units("a", json!([disable_b]))]).unwrap();
    assert!(!left_alone.layer.record.entries.contains_key(alias));

    let handed_over = made_on(&base, &[units("a", json!([enable_b, disable_a]))]).unwrap();
    let target = "/usr/lib/systemd/system/b.service".to_owned();
    assert_eq!(
        handed_over.layer.record.entries[alias].kind,
        Kind::Link { target }
    );
}

#[test]
fn unit_links_are_those_that_systemctl_makes() {
    let mut base = base();
    for (name, text) in UNIT_FILES {
        let path = format!("/usr/lib/systemd/system/{name}");
        base.extend(tree(&[(&path, text)]));
    }

    for (unit, enabled) in [
        ("a.timer", true),
        ("b.service", true),
        ("d@.service", true),
        ("d@two.service", true),
        ("e.service", true),
        ("f.service", true),
        ("old.service", false),
        ("old.service", true),
    ] {
        let ours = links_of_layer(&base, unit, enabled);
        let theirs = links_of_systemctl(&base, unit, enabled);

        assert_eq!(ours, theirs, "{unit}");
    }
}

fn links_of_layer(base: &Members, unit: &str, enabled: bool) -> Links {
    let base = facts(&[base]);
    let config = units("a", json!([{"name": unit, "enabled": enabled}]));
    let image = flattened(&base, &made_on(&base, &[config]).unwrap());

    image
        .beneath("/etc")
        .filter(|(_, fact)| fact.shape == Shape::Link)
        .map(|(path, fact)| (path.to_owned(), fact.detail))
        .collect()
}

fn links_of_systemctl(base: &Members, unit: &str, enabled: bool) -> Links {
    let root = tempfile::tempdir().unwrap();
    let tar = archive::tar(base).unwrap();
    tar::Archive::new(&tar[..]).unpack(root.path()).unwrap();

    let verb = if enabled { "enable" } else { "disable" };
    run(Command::new("systemctl")
        .arg("--root")
        .arg(root.path())
        .args([verb, unit]));

    links_on_disk(root.path(), "etc")
}

/// `directory` is relative to `root`.
fn links_on_disk(root: &Path, directory: &str) -> Links {
    let mut links = Links::new();

    for entry in fs::read_dir(root.join(directory)).unwrap() {
        let entry = entry.unwrap();
        let path = format!("{directory}/{}", entry.file_name().display());

        if let Ok(target) = fs::read_link(entry.path()) {
            links.insert(format!("/{path}"), target.display().to_string());
        } else if entry.path().is_dir() {
            links.extend(links_on_disk(root, &path));
        }
    }

    links
}
