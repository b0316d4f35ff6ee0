use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use super::rendered::{Kind, Owner};
use super::*;

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn input(name: &str, spec: Value) -> Input {
    Input {
        name: name.into(),
        origin: None,
        labels: BTreeMap::new(),
        spec,
        strays: Vec::new(),
    }
}

pub fn versioned(name: &str, version: &str, mut config: Value) -> Input {
    config["ignition"] = json!({"version": version});
    input(name, json!({"config": config}))
}

pub fn ignition(name: &str, config: Value) -> Input {
    versioned(name, "3.4.0", config)
}

pub fn files(name: &str, files: Value) -> Input {
    ignition(name, json!({"storage": {"files": files}}))
}

pub fn units(name: &str, units: Value) -> Input {
    ignition(name, json!({"systemd": {"units": units}}))
}

pub fn file(path: &str, text: &str) -> Value {
    json!({"path": path, "contents": {"source": data_url::encode(text.as_bytes())}})
}

pub fn render(inputs: &[Input]) -> Result<Rendering> {
    check(inputs)?.merge(&Fetched::new())
}

fn refusal(input: Input) -> String {
    format!("{:#}", render(&[input]).unwrap_err())
}

fn gzip(bytes: &[u8]) -> String {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    data_url::encode(&encoder.finish().unwrap())
}

#[test]
fn a_later_entry_inherits_what_it_leaves_out() {
    let first = json!([{"path": "/etc/a", "mode": 0o600, "user": {"name": "core"},
        "contents": {"source": gzip(b"one"), "compression": "gzip"}, "append": [{"source": "data:,+"}]}]);
    let second = json!([{"path": "/etc/a", "contents": {"source": "data:,two"}, "append": [{"source": "data:,!"}]}]);
    let rendering = render(&[files("b", second), files("a", first)]).unwrap();
    let entry = &rendering.rendered.entries["/etc/a"];
    assert_eq!(entry.kind, Kind::File("two+!".into()));
    assert_eq!(
        (entry.mode, entry.user.clone()),
        (Some(0o600), Some(Owner::Name("core".into())))
    );
    assert_eq!(rendering.suppliers["/etc/a"], ["a", "b"]);
}

#[test]
fn a_custom_pools_first_config_overrides_workers_last() {
    let with_role = |name, role: &str| Input {
        labels: [(crate::api::names::ROLE.into(), role.into())].into(),
        ..files(name, json!([file("/etc/a", role)]))
    };
    let rendering = render(&[with_role("00-a", "infra"), with_role("99-z", "worker")]).unwrap();
    assert_eq!(
        rendering.rendered.entries["/etc/a"].kind,
        Kind::File("infra".into())
    );
}

#[test]
fn an_entry_of_another_kind_inherits_nothing() {
    let directory = ignition(
        "b",
        json!({"storage": {"directories": [{"path": "/etc/a"}]}}),
    );
    let rendering = render(&[
        files("a", json!([{"path": "/etc/a", "mode": 0o600}])),
        directory,
    ])
    .unwrap();
    assert_eq!(
        rendering.rendered.entries["/etc/a"],
        rendered::Entry::plain(Kind::Directory)
    );
}

#[test]
fn spec_2_keeps_the_last_duplicate_and_overrides_nothing_with_defaults() {
    let old = json!({
        "storage": {"files": [
            {"filesystem": "root", "path": "/etc/a", "mode": 0o600, "contents": {"source": "data:,1"}},
            {"filesystem": "root", "path": "/etc/a", "contents": {"source": "data:,2"}},
            {"filesystem": "root", "path": "/etc/b", "append": true, "contents": {"source": "data:,3"}},
        ]},
        "systemd": {"units": [{"name": "a.service", "mask": false, "contents": ""}, {"name": "b.service", "enable": true}]},
        "networkd": {},
    });
    let masked = units("a", json!([{"name": "a.service", "mask": true}]));
    let Rendering {
        rendered, warnings, ..
    } = render(&[masked, versioned("b", "2.2.0", old)]).unwrap();
    assert_eq!(
        rendered.entries["/etc/a"],
        rendered::Entry::plain(Kind::File("2".into()))
    );
    assert_eq!(rendered.entries["/etc/b"].kind, Kind::Appended("3".into()));
    assert_eq!(
        rendered.entries["/etc/systemd/system/a.service"].kind,
        Kind::Link("/dev/null".into())
    );
    assert_eq!(rendered.enabled, [("b.service".into(), true)].into());
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn machine_settings_merge_as_in_the_mco() {
    let rendered = render(&[
        input(
            "a",
            json!({"kernelType": "realtime", "fips": true, "kernelArguments": ["a=1 b=\"x y\""], "osImageURL": "x"}),
        ),
        input(
            "b",
            json!({"kernelType": "default", "fips": false, "kernelArguments": ["a=1"], "osImageURL": ""}),
        ),
    ]);
    let rendered = rendered.unwrap().rendered;
    assert_eq!(rendered.kernel_arguments, ["a=1", "b=\"x y\"", "a=1"]);
    assert_eq!(
        (rendered.kernel_type, rendered.fips),
        (Some("realtime".into()), true)
    );
    assert_eq!(rendered.os_image_url.as_deref(), Some("x"));
}

#[test]
fn refusals_name_the_object_the_field_and_the_cure() {
    let one = |mut entry: Value| {
        entry
            .as_object_mut()
            .unwrap()
            .entry("path")
            .or_insert("/etc/a".into());
        files("bad", json!([entry]))
    };
    let links = |links: Value| ignition("bad", json!({"storage": {"links": links}}));
    let special = json!({"storage": {"files": [{"path": "/etc/a", "mode": 0o4755}]}});
    for (input, expected) in [
        (
            one(json!({"mode": 644})),
            "files[0] (/etc/a): mode: 644 is read as a decimal number",
        ),
        (one(json!({"mode": 4755})), "write 04755"),
        (
            one(json!({"mode": "0644"})),
            "it is \"0644\", and must be a whole number",
        ),
        (one(json!({"mode": -1})), "it is -1"),
        (
            versioned("bad", "3.2.0", special),
            "needs ignition.version 3.4.0",
        ),
        (
            one(json!({"contents": {"source": "data:,a b"}})),
            "(/etc/a): contents.source: ' ' at offset 7",
        ),
        (
            one(json!({"contents": {"inline": "a"}})),
            "contents.inline: this is Butane's field",
        ),
        (
            one(json!({"contents": {"source": "data:,a", "compression": "gzip"}})),
            "but the contents are not",
        ),
        (
            one(json!({"contents": {"source": "data:,a", "verification": {"hash": "sha512-00"}}})),
            "do not match",
        ),
        (one(json!({"path": "etc/a"})), "\"etc/a\" is relative"),
        (one(json!({"path": "/etc/../a"})), "holds \"..\""),
        (
            one(json!({"path": "/usr/lib/laminate/record.json"})),
            "belongs to laminate",
        ),
        (
            files("bad", json!([file("/etc/a", ""), file("/etc//a", "")])),
            "/etc/a is a duplicate",
        ),
        (
            files("bad", json!([file("/etc/a", ""), file("/etc/a/b", "")])),
            "/etc/a/b: it lies beneath /etc/a",
        ),
        (
            links(
                json!([{"path": "/etc/a", "target": "b"}, {"path": "/etc/b", "target": "/etc/a"}]),
            ),
            "form a loop",
        ),
        (
            units("bad", json!([{"name": "../a.service"}])),
            "holds a slash",
        ),
        (
            units(
                "bad",
                json!([{"name": "a.service", "dropins": [{"name": "../x.conf"}]}]),
            ),
            "no drop-in's name",
        ),
        (
            versioned("bad", "3.6.0", json!({})),
            "version: \"3.6.0\" is not supported",
        ),
        (
            input("bad", json!({"kernelType": "fast"})),
            "spec.kernelType: \"fast\" is unknown",
        ),
        (
            input("bad", json!({"extensions": ["a; reboot"]})),
            "not a package name",
        ),
        (
            input("bad", json!({"kernelArguments": ["a=\"b"]})),
            "never closed",
        ),
    ] {
        let error = refusal(input);
        assert!(
            error.starts_with("MachineConfig bad: ") && error.contains(expected),
            "{expected}: {error}"
        );
    }
}

#[test]
fn nothing_is_dropped_in_silence() {
    let config = json!({
        "storage": {"filesystems": [{"device": "/dev/b"}], "files": [
            {"path": "/tmp/a", "mode": 444, "colour": "red", "contents": {"source": "data:,"}}]},
        "passwd": {"users": [{"name": "core", "shell": "/bin/zsh"}]},
        "Systemd": {"units": [{"name": "a.service", "enabled": true}]},
    });
    let rendering = render(&[ignition("a", config)]).unwrap();
    assert!(rendering.rendered.enabled["a.service"]);
    for expected in [
        "filesystems: an image cannot carry",
        "outlive a reboot",
        "write 0444",
        "colour: unknown",
        "shell",
        "Systemd",
    ] {
        assert!(
            rendering
                .warnings
                .iter()
                .any(|warning| warning.contains(expected)),
            "{expected}"
        );
    }
}

#[test]
fn a_compression_bomb_stops_at_the_limit() {
    let member = data_url::decode(&gzip(&vec![0; 1 << 20])).unwrap();
    let contents = json!({"source": data_url::encode(&member.repeat(1000)), "compression": "gzip"});
    let error = refusal(files(
        "bad",
        json!([{"path": "/etc/a", "contents": contents}]),
    ));
    assert!(error.contains("limit of 64 MiB"), "{error}");
}

#[test]
fn the_name_of_a_known_config_never_changes() {
    let rendered = render(&[files("a", json!([file("/etc/a", "text")]))])
        .unwrap()
        .rendered;
    assert_eq!(
        rendered.name("worker"),
        "rendered-worker-06f33f35e299c364e15a4f459f9039ae"
    );
}

fn spelt(path: &str, bytes: &[u8], mode: u32, spelling: u8) -> Value {
    let percent: String = bytes.iter().map(|byte| format!("%{byte:02x}")).collect();
    let (head, tail) = bytes.split_at(bytes.len() / 2);
    let mut entry = match spelling % 4 {
        0 => json!({"contents": {"source": format!("data:,{percent}")}, "overwrite": true}),
        1 => {
            json!({"contents": {"source": gzip(bytes), "compression": "gzip"}, "user": {"name": "root"}})
        }
        2 => {
            json!({"contents": {"source": data_url::encode(head)}, "append": [{"source": data_url::encode(tail)}]})
        }
        _ => json!({"contents": {"source": data_url::encode(bytes)}, "group": {"id": 0}}),
    };
    entry["path"] = json!(path);
    if mode != 0o644 || spelling > 127 {
        entry["mode"] = json!(mode);
    }
    entry
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn spelling_order_and_grouping_do_not_matter(
        entries in prop::collection::btree_map(
            "/etc/[a-c]{1,2}/[a-z]\\.conf",
            (prop::collection::vec(any::<u8>(), 0..40), prop::sample::select(vec![0o644, 0o600, 0o755]), any::<(u8, u8)>()),
            0..8,
        ),
    ) {
        let together = entries.iter().map(|(path, (bytes, mode, (way, _)))| spelt(path, bytes, *mode, *way));
        let together = render(&[files("all", together.collect())]).unwrap().rendered;
        let apart = entries.iter().enumerate().map(|(index, (path, (bytes, mode, (_, way))))| {
            let config = json!({"storage": {"files": [spelt(path, bytes, *mode, *way)]}});
            versioned(&format!("{way}-{index}"), &format!("3.{}.0", way % 6), config)
        });
        let apart = render(&apart.collect::<Vec<_>>()).unwrap().rendered;
        prop_assert_eq!(together.name("worker"), apart.name("worker"));
        prop_assert_eq!(&rendered::Rendered::parse(&together.to_bytes()).unwrap(), &together);
        prop_assert_eq!(&render(&[input("again", together.to_spec())]).unwrap().rendered, &together);
    }

    #[test]
    fn each_field_comes_from_the_last_config_that_sets_it(
        layers in prop::collection::vec((prop::option::of("[a-z]{1,4}"), prop::option::of(0u32..256)), 1..6),
    ) {
        let inputs: Vec<Input> = layers.iter().enumerate().rev().map(|(index, (text, mode))| {
            let source = text.as_ref().map(|text| format!("data:,{text}"));
            files(&index.to_string(), json!([{"path": "/etc/a", "mode": mode, "contents": {"source": source}}]))
        }).collect();
        let entry = render(&inputs).unwrap().rendered.entries.remove("/etc/a").unwrap();
        let text = layers.iter().rev().find_map(|(text, _)| text.clone());
        let mode = layers.iter().rev().find_map(|(_, mode)| *mode);
        prop_assert_eq!(entry.mode, mode.or(text.as_ref().map(|_| 0o644)));
        prop_assert_eq!(entry.kind, text.map_or(Kind::Appended("".into()), |text| Kind::File(text.into())));
    }
}

#[test]
fn spec_2_writes_and_appends_in_turn() {
    let entry = |text: &str, append: bool| json!({"filesystem": "root", "path": "/etc/a", "append": append, "contents": {"source": format!("data:,{text}")}});
    let mut first = entry("a", false);
    first["mode"] = json!(0o600);
    let files = json!({"storage": {"files": [entry("lost", false), first, entry("b", true), entry("c", true)]}});
    let rendered = render(&[versioned("a", "2.2.0", files)]).unwrap().rendered;
    assert_eq!(
        (
            &rendered.entries["/etc/a"].kind,
            rendered.entries["/etc/a"].mode
        ),
        (&Kind::File("abc".into()), Some(0o600))
    );
}

#[test]
fn special_bits_typed_as_decimal_are_warned_about() {
    for (mode, warnings) in [
        (1777, 1),
        (2644, 1),
        (2700, 1),
        (1750, 1),
        (0o1777, 0),
        (0o2755, 0),
        (0o4755, 0),
    ] {
        let rendering = render(&[files(
            "a",
            json!([{"path": "/etc/a", "mode": mode, "contents": {"source": "data:,a"}}]),
        )]);
        assert_eq!(rendering.unwrap().warnings.len(), warnings, "{mode}");
    }
}
