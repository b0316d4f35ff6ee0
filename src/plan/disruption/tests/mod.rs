//! The MCO's rules and a pool's own. `extended` has the rest.

mod extended;

use serde_json::{Value, json};

use super::*;
use crate::config::Input;
use crate::config::tests::{file, files, ignition, input, units};
use crate::image::tests::made;

fn verdict(to: Input, policy: Value) -> Verdict {
    let old = made(&[]).unwrap().layer;
    let new = made(&[to]).unwrap().layer;
    let rules = Rules::new(&serde_json::from_value(policy).unwrap()).unwrap();
    let base: &[u8] = b"unqualified-search-registries = ['a']";

    let old = Side {
        record: Some(&old.record),
        registries: base,
        contents: &|_| Contents::Unknown,
    };
    let new = Side {
        record: Some(&new.record),
        registries: new.content(REGISTRIES_CONF).map_or(base, |bytes| bytes),
        contents: &|_| Contents::Unknown,
    };
    decide(old, new, &rules, &BTreeSet::new())
}

fn rule(path: &str, kind: &str) -> Value {
    json!({
        "path": path,
        "actions": [{"type": kind, "restart": {"serviceName": "a.service"}}],
    })
}

#[test]
fn the_longest_rule_decides_and_an_uncovered_path_reboots() {
    let policy = json!({"files": [
        rule("/", "None"),
        rule("/etc/a", "Reboot"),
        rule("/etc/a/b/", "Restart"),
        rule("/usr/local/bin", "Drain"),
    ]});

    for (path, expected) in [
        ("/etc/a/b/c", Disruption::Live),
        ("/etc/a/bc", Disruption::Reboot),
        ("/usr/local/bin/x", Disruption::Drain),
        ("/usr/share/x", Disruption::Reboot),
    ] {
        assert_eq!(
            verdict(files("a", json!([file(path, "x")])), policy.clone()).disruption,
            expected,
            "{path}"
        );
    }

    let uncovered = verdict(files("a", json!([file("/etc/x", "")])), json!({}));
    assert_eq!(
        uncovered,
        Verdict::reboot("/etc/x changes, and no disruption rule covers it")
    );
}

#[test]
fn a_unit_rule_covers_drop_ins_and_reloads_systemd_first() {
    let policy =
        json!({"units": [{"name": "old.service", "actions": rule("", "Restart")["actions"]}]});
    let dropin = units(
        "a",
        json!([{"name": "old.service", "dropins": [{"name": "a.conf", "contents": "x"}]}]),
    );
    assert_eq!(
        verdict(dropin, policy).steps,
        [Step::DaemonReload, Step::Restart("a.service".into())]
    );
}

#[test]
fn defaults_need_no_rule() {
    let keys = json!({"passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["k"]}]}});
    let registries = |search: &str| {
        let text = format!("unqualified-search-registries = {search}");
        files("a", json!([file(REGISTRIES_CONF, &text)]))
    };

    for (to, expected) in [
        (ignition("a", keys), Disruption::Live),
        (registries("['a', 'b']"), Disruption::Live),
        (registries("['b']"), Disruption::Drain),
        (
            files("a", json!([file("/etc/chrony.conf", "pool a\n")])),
            Disruption::None,
        ),
        (
            units("a", json!([{"name": "old.service", "enabled": true}])),
            Disruption::None,
        ),
        (
            input("a", json!({"kernelArguments": ["a"]})),
            Disruption::Reboot,
        ),
    ] {
        assert_eq!(
            verdict(to.clone(), json!({})).disruption,
            expected,
            "{to:?}"
        );
    }
}

#[test]
fn a_malformed_rule_is_named() {
    let policy = json!({"files": [{"path": "/etc/a", "actions": [{"type": "Reload"}]}]});
    let policy = serde_json::from_value(policy).unwrap();

    let error = format!("{:#}", Rules::new(&policy).err().unwrap());

    assert!(
        error.starts_with("spec.disruption.files[0].actions: reload.serviceName is missing"),
        "{error}"
    );
}
