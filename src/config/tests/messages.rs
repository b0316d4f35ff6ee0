//! Errors and warnings. Each names the config, the field and the cure.

use serde_json::{Value, json};

use super::{
    file, files, gzip, gzip_contents, ignition, input, links, refusal, render, units, versioned,
};
use crate::config::Input;

#[track_caller]
fn assert_refused(config: Input, expected: &str) {
    let error = refusal(&[config]);

    assert!(error.starts_with("MachineConfig bad: "), "{error}");
    assert!(error.contains(expected), "{error}");
}

/// A config of the file `/etc/a`, with one field set.
fn file_with(field: &str, value: Value) -> Input {
    let mut file = json!({"path": "/etc/a"});
    file[field] = value;

    files("bad", json!([file]))
}

#[test]
fn bad_modes_are_refused() {
    for (mode, expected) in [
        (
            json!(644),
            "files[0] (/etc/a): mode: 644 is read as a decimal number",
        ),
        (json!(4755), "write 04755"),
        (json!("0644"), "it is \"0644\", and must be a whole number"),
        (json!(-1), "it is -1"),
    ] {
        assert_refused(file_with("mode", mode), expected);
    }

    let setuid = json!({"storage": {"files": [{"path": "/etc/a", "mode": 0o4755}]}});
    assert_refused(
        versioned("bad", "3.2.0", setuid),
        "needs ignition.version 3.4.0",
    );
}

#[test]
fn bad_contents_are_refused() {
    let with_space = json!({"source": "data:,a b"});
    let butane = json!({"inline": "a"});
    let not_gzip = json!({"source": "data:,a", "compression": "gzip"});
    let wrong_hash = json!({"source": "data:,a", "verification": {"hash": "sha512-00"}});

    for (contents, expected) in [
        (with_space, "(/etc/a): contents.source: ' ' at offset 7"),
        (butane, "contents.inline: this is Butane's field"),
        (not_gzip, "but the contents are not"),
        (wrong_hash, "do not match"),
    ] {
        assert_refused(file_with("contents", contents), expected);
    }
}

#[test]
fn a_compression_bomb_stops_at_the_limit() {
    let bomb = gzip(&vec![0; 1 << 20]).repeat(1000);

    assert_refused(
        file_with("contents", gzip_contents(&bomb)),
        "limit of 64 MiB",
    );
}

#[test]
fn bad_paths_are_refused() {
    for (path, expected) in [
        ("etc/a", "\"etc/a\" is relative"),
        ("/etc/../a", "holds \"..\""),
        ("/usr/lib/laminate/record.json", "belongs to laminate"),
    ] {
        assert_refused(file_with("path", json!(path)), expected);
    }
}

#[test]
fn paths_that_clash_are_refused() {
    let twice = json!([file("/etc/a", ""), file("/etc//a", "")]);
    assert_refused(files("bad", twice), "/etc/a is a duplicate");

    let nested = json!([file("/etc/a", ""), file("/etc/a/b", "")]);
    assert_refused(files("bad", nested), "/etc/a/b: it lies beneath /etc/a");

    let circle = json!([
        {"path": "/etc/a", "target": "b"},
        {"path": "/etc/b", "target": "/etc/a"},
    ]);
    assert_refused(links("bad", circle), "form a loop");
}

#[test]
fn bad_unit_names_are_refused() {
    let unit = json!([{"name": "../a.service"}]);
    assert_refused(units("bad", unit), "holds a slash");

    let dropin = json!([{"name": "a.service", "dropins": [{"name": "../x.conf"}]}]);
    assert_refused(units("bad", dropin), "no drop-in's name");
}

#[test]
fn an_unknown_ignition_version_is_refused() {
    let config = versioned("bad", "3.7.0", json!({}));

    assert_refused(config, "version: \"3.7.0\" is not supported");
}

#[test]
fn bad_machine_settings_are_refused() {
    for (spec, expected) in [
        (
            json!({"kernelType": "fast"}),
            "spec.kernelType: \"fast\" is unknown",
        ),
        (json!({"extensions": ["a; reboot"]}), "not a package name"),
        (json!({"kernelArguments": ["a=\"b"]}), "never closed"),
    ] {
        assert_refused(input("bad", spec), expected);
    }
}

#[test]
fn nothing_is_dropped_in_silence() {
    let config = json!({
        "storage": {
            "filesystems": [{"device": "/dev/b"}],
            "files": [
                {"path": "/tmp/a", "mode": 444, "colour": "red", "contents": {"source": "data:,"}},
            ],
        },
        "passwd": {"users": [{"name": "core", "shell": "/bin/zsh"}]},
        "Systemd": {"units": [{"name": "a.service", "enabled": true}]},
    });

    let rendering = render(&[ignition("a", config)]).unwrap();

    assert!(rendering.rendered.enabled["a.service"]);
    let warnings = rendering.warnings.join("\n");
    for expected in [
        "filesystems: an image cannot carry",
        "outlive a reboot",
        "write 0444",
        "colour: unknown",
        "shell",
        "Systemd",
    ] {
        assert!(warnings.contains(expected), "{expected}: {warnings}");
    }
}

#[test]
fn special_bits_apply_from_3_4_and_are_warned_about_before_3_6() {
    for (version, warnings) in [("3.4.0", 1), ("3.5.0", 1), ("3.6.0", 0)] {
        let directory = json!({"path": "/var/a", "mode": 0o1777});
        let config = versioned(
            "a",
            version,
            json!({"storage": {"directories": [directory]}}),
        );

        let rendering = render(&[config]).unwrap();

        assert_eq!(rendering.rendered.entries["/var/a"].mode, Some(0o1777));
        assert_eq!(rendering.warnings.len(), warnings, "{version}");
        for warning in rendering.warnings {
            assert!(warning.contains("Ignition itself drops"), "{warning}");
        }
    }
}

#[test]
fn a_status_has_the_first_error_and_counts_the_others() {
    let error = refusal(&[files("a", json!([{"path": "b", "mode": 644}, {}]))]);

    assert_eq!(
        error,
        "MachineConfig a: spec.config.storage.files[0].path: \"b\" is relative; start it with / \
         (`laminate render` lists 2 more errors)"
    );
}

#[test]
fn special_bits_typed_as_decimal_are_warned_about() {
    let count_warnings = |mode: u32| {
        let mut file = file("/etc/a", "a");
        file["mode"] = json!(mode);
        let config = versioned("a", "3.6.0", json!({"storage": {"files": [file]}}));
        render(&[config]).unwrap().warnings.len()
    };

    for decimal in [1777, 2644, 2700, 1750] {
        assert_eq!(count_warnings(decimal), 1, "{decimal}");
    }
    for octal in [0o1777, 0o2755, 0o4755] {
        assert_eq!(count_warnings(octal), 0, "{octal:o}");
    }
}
