//! What comes of configs, or entries of one config, that name the same thing.

use proptest::prelude::*;
use serde_json::json;

use super::{file, files, gzip, gzip_contents, ignition, input, render, seeded, units, versioned};
use crate::api::names;
use crate::config::rendered::{Entry, Kind, Owner};

#[test]
fn a_later_entry_inherits_what_it_leaves_out() {
    let first = json!([{
        "path": "/etc/a",
        "mode": 0o600,
        "user": {"name": "core"},
        "contents": gzip_contents(&gzip(b"one")),
        "append": [{"source": "data:,+"}],
    }]);
    let second = json!([{
        "path": "/etc/a",
        "contents": {"source": "data:,two"},
        "append": [{"source": "data:,!"}],
    }]);

    let rendering = render(&[files("b", second), files("a", first)]).unwrap();

    let entry = &rendering.rendered.entries["/etc/a"];
    assert_eq!(entry.kind, Kind::File("two+!".into()));
    assert_eq!(entry.mode, Some(0o600));
    assert_eq!(entry.user, Some(Owner::Name("core".into())));
    assert_eq!(rendering.suppliers["/etc/a"], ["a", "b"]);
}

#[test]
fn a_custom_pools_first_config_overrides_workers_last() {
    let with_role = |name, role: &str| {
        let mut config = files(name, json!([file("/etc/a", role)]));
        config.labels.insert(names::ROLE.into(), role.into());
        config
    };

    let rendering = render(&[with_role("00-a", "infra"), with_role("99-z", "worker")]).unwrap();

    let entry = &rendering.rendered.entries["/etc/a"];
    assert_eq!(entry.kind, Kind::File("infra".into()));
}

#[test]
fn an_entry_of_another_kind_inherits_nothing() {
    let file = files("a", json!([{"path": "/etc/a", "mode": 0o600}]));
    let storage = json!({"directories": [{"path": "/etc/a"}]});
    let directory = ignition("b", json!({"storage": storage}));

    let rendered = render(&[file, directory]).unwrap().rendered;

    assert_eq!(rendered.entries["/etc/a"], Entry::plain(Kind::Directory));
}

#[test]
fn a_unit_wins_over_a_later_file_with_a_warning() {
    let dropins = json!([{"name": "10-a.conf", "contents": "own"}]);
    let unit = json!([{"name": "a.service", "contents": "own", "dropins": dropins}]);
    let unit = units("a", unit);

    for path in [
        "/etc/systemd/system/a.service",
        "/etc/systemd/system/a.service.d/10-a.conf",
    ] {
        let other = files("b", json!([file(path, "other")]));
        let rendering = render(&[unit.clone(), other]).unwrap();

        let entry = &rendering.rendered.entries[path];
        assert_eq!(entry.kind, Kind::File("own".into()));
        assert_eq!(rendering.warnings.len(), 1);
        assert!(rendering.warnings[0].contains(&format!("{path}: it is declared under both")));

        let same = files("b", json!([file(path, "own")]));
        assert!(render(&[unit.clone(), same]).unwrap().warnings.is_empty());
    }
}

#[test]
fn spec_2_keeps_the_last_duplicate_and_overrides_nothing_with_defaults() {
    let masked = units("a", json!([{"name": "a.service", "mask": true}]));
    let old = json!({
        "storage": {"files": [
            {
                "filesystem": "root",
                "path": "/etc/a",
                "mode": 0o600,
                "contents": {"source": "data:,1"},
            },
            {
                "filesystem": "root",
                "path": "/etc/a",
                "contents": {"source": "data:,2"},
            },
            {
                "filesystem": "root",
                "path": "/etc/b",
                "append": true,
                "contents": {"source": "data:,3"},
            },
        ]},
        "systemd": {"units": [
            {"name": "a.service", "mask": false, "contents": ""},
            {"name": "b.service", "enable": true},
        ]},
        "networkd": {},
    });

    let rendering = render(&[masked, versioned("b", "2.2.0", old)]).unwrap();

    let entries = &rendering.rendered.entries;
    assert_eq!(entries["/etc/a"], Entry::plain(Kind::File("2".into())));
    assert_eq!(entries["/etc/b"].kind, Kind::Appended("3".into()));
    assert_eq!(
        entries["/etc/systemd/system/a.service"].kind,
        Kind::Link("/dev/null".into())
    );
    assert_eq!(
        rendering.rendered.enabled,
        [("b.service".into(), true)].into()
    );
    assert_eq!(rendering.warnings, [""; 0]);
}

#[test]
fn spec_2_writes_and_appends_in_turn() {
    let entry = |text: &str, append: bool| {
        json!({
            "filesystem": "root",
            "path": "/etc/a",
            "append": append,
            "contents": {"source": format!("data:,{text}")},
        })
    };
    let mut first = entry("a", false);
    first["mode"] = json!(0o600);
    let entries = [
        entry("lost", false),
        first,
        entry("b", true),
        entry("c", true),
    ];
    let config = versioned("a", "2.2.0", json!({"storage": {"files": entries}}));

    let rendered = render(&[config]).unwrap().rendered;

    assert_eq!(rendered.entries["/etc/a"].kind, Kind::File("abc".into()));
    assert_eq!(rendered.entries["/etc/a"].mode, Some(0o600));
}

#[test]
fn machine_settings_merge_as_in_the_mco() {
    let first = json!({
        "kernelType": "realtime",
        "fips": true,
        "kernelArguments": ["a=1 b=\"x y\""],
        "osImageURL": "x",
    });
    let second = json!({
        "kernelType": "default",
        "fips": false,
        "kernelArguments": ["a=1"],
        "osImageURL": "",
    });

    let rendering = render(&[input("a", first), input("b", second)]).unwrap();

    let rendered = rendering.rendered;
    assert_eq!(rendered.kernel_arguments, ["a=1", "b=\"x y\"", "a=1"]);
    assert_eq!(rendered.kernel_type.as_deref(), Some("realtime"));
    assert!(rendered.fips);
    assert_eq!(rendered.os_image_url.as_deref(), Some("x"));
}

/// For each of a few configs, a file's text and its mode, either of which may be left out.
fn texts_and_modes() -> impl Strategy<Value = Vec<(Option<String>, Option<u32>)>> {
    let text = prop::option::of("[a-z]{1,4}");
    let mode = prop::option::of(0u32..256);

    prop::collection::vec((text, mode), 1..6)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn each_field_comes_from_the_last_config_that_sets_it(configs in texts_and_modes()) {
        let mut inputs = Vec::new();
        for (index, (text, mode)) in configs.iter().enumerate().rev() {
            let source = text.as_ref().map(|text| format!("data:,{text}"));
            let file = json!({"path": "/etc/a", "mode": mode, "contents": {"source": source}});
            inputs.push(files(&index.to_string(), json!([file])));
        }

        let rendered = render(&inputs).unwrap().rendered;

        let entry = &rendered.entries["/etc/a"];
        let last_text = configs.iter().rev().find_map(|(text, _)| text.clone());
        let last_mode = configs.iter().rev().find_map(|(_, mode)| *mode);
        if let Some(text) = last_text {
            prop_assert_eq!(&entry.kind, &Kind::File(text.into()));
            prop_assert_eq!(entry.mode, last_mode.or(Some(0o644)));
        } else {
            prop_assert_eq!(&entry.kind, &Kind::Appended("".into()));
            prop_assert_eq!(entry.mode, last_mode);
        }
    }
}
