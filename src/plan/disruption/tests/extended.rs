//! The extended rules, on nodes that are described by hand. The guest's step `rules` has real ones.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::super::conditions::{read_sysctl, rehearse_loading};
use super::super::table::TABLE;
use super::*;
use crate::api::layered_pool::{LayeredPoolSpec, answer_to};
use crate::config::secrets::Patterns;
use crate::image::tests::{base, facts};

const SYSCTL: &str = "/etc/sysctl.d/a.conf";
const SCRIPT: &str = "/usr/local/bin/a.sh";
const SERVICE: &str = "[Service]\nExecStart=/usr/local/bin/a.sh\n\
                       [Install]\nWantedBy=multi-user.target\n";

/// It has every program.
#[derive(Default)]
struct Node {
    paths: Vec<&'static str>,
    outputs: BTreeMap<Vec<String>, &'static str>,
    /// By unit and property. A unit that is not here is inactive.
    units: Vec<(&'static str, &'static str, &'static str)>,
}

impl Facts for Node {
    fn has_path(&self, path: &str) -> Result<bool> {
        Ok(self.paths.contains(&path))
    }

    fn can_run(&self, _: &str) -> bool {
        true
    }

    fn output(&self, argv: &[String]) -> Result<String> {
        Ok((*self.outputs.get(argv).context("it failed")?).to_owned())
    }

    fn unit(&self, name: &str, _: &[&str]) -> Result<BTreeMap<String, String>> {
        let mut shown = BTreeMap::from([("ActiveState".to_owned(), "inactive".to_owned())]);
        for (_, property, value) in self.units.iter().filter(|(unit, ..)| *unit == name) {
            shown.insert((*property).to_owned(), (*value).to_owned());
        }
        Ok(shown)
    }
}

fn running(unit: &'static str) -> Node {
    Node {
        units: vec![(unit, "ActiveState", "active")],
        ..Node::default()
    }
}

/// A name without a slash is a unit, which is enabled if it says where.
fn image(entries: &[(&str, &str)]) -> Snapshot {
    let config = |(index, (name, text)): (usize, &(&str, &str))| {
        let own_name = index.to_string();
        if name.contains('/') {
            return files(&own_name, json!([file(name, text)]));
        }

        let unit = match *text {
            "disabled" => json!({"name": name, "enabled": false}),
            _ if text.contains("[Install]") => {
                json!({"name": name, "contents": text, "enabled": true})
            }
            _ => json!({"name": name, "contents": text}),
        };
        units(&own_name, json!([unit]))
    };
    let configs: Vec<Input> = entries.iter().enumerate().map(config).collect();

    Snapshot {
        layer: Some(made(&configs).unwrap().layer),
        lower: Some(facts(&[&base()])),
    }
}

fn rules(policy: Value) -> Rules {
    Rules::new(&serde_json::from_value(policy).unwrap()).unwrap()
}

fn extended(old: &[(&str, &str)], new: &[(&str, &str)]) -> Verdict {
    between(
        &image(old),
        &image(new),
        &rules(json!({"builtIn": "Extended"})),
    )
}

fn words(steps: &[Step]) -> String {
    let words: Vec<String> = steps.iter().map(ToString::to_string).collect();
    words.join(", ")
}

#[track_caller]
fn assert_live(verdict: &Verdict, steps: &str) {
    assert_eq!(verdict.disruption, Disruption::Live, "{}", verdict.reason);
    assert_eq!(words(&verdict.steps), steps);
}

#[track_caller]
fn assert_reboots(verdict: &Verdict, why: &str) {
    assert_eq!(verdict.disruption, Disruption::Reboot, "{why}: {verdict:?}");
    assert!(verdict.reason.contains(why), "{}", verdict.reason);
}

#[test]
fn each_rows_paths_are_globs() {
    for row in TABLE.iter() {
        Patterns::new(row.paths).unwrap();
    }
}

#[test]
fn the_default_reboots_and_says_when_the_extended_rules_would_not() {
    let by_default = |path| between(&image(&[]), &image(&[(path, "a")]), &rules(json!({})));

    assert_reboots(&by_default("/etc/motd"), "no disruption rule covers it");
    assert!(by_default("/etc/motd").is_live_if_extended);
    assert!(!by_default("/etc/unknown").is_live_if_extended);
}

#[test]
fn only_the_sysctls_that_change_are_set_however_the_file_is_typed() {
    let old = [(SYSCTL, "vm.swappiness = 1\nfs.file-max=9\n")];
    let new = "\u{feff}# A note\r\n vm/swappiness=1\r\nfs.file-max = 10\r\n\
               -net.ipv4.conf.eth0/1.proxy_arp = 1";

    assert_live(
        &extended(&old, &[(SYSCTL, new)]),
        "set fs/file-max, net/ipv4/conf/eth0.1/proxy_arp",
    );
}

#[test]
fn what_a_running_node_would_not_take_as_a_booting_one_reboots() {
    let modprobe = "/etc/modprobe.d/a.conf";
    let udev = "/etc/udev/rules.d/a.rules";
    let tmpfiles = "/etc/tmpfiles.d/a.conf";
    let anchor = "/etc/pki/ca-trust/source/anchors/a.crt";

    for (path, text, why) in [
        (SYSCTL, "net.ipv4.conf.*.rp_filter=1", "not one key"),
        (SYSCTL, "net.ipv6.conf.default.accept_ra=0", "only at boot"),
        (SYSCTL, "kernel.modules_disabled=1", "only at boot"),
        (SYSCTL, "kernel.panic=5", "wants kernel/panic at 10"),
        ("/etc/modules-load.d/a.conf", "-r", "not a module's name"),
        (modprobe, "alias a b", "other modules"),
        ("/etc/audit/rules.d/a.rules", "-e 2", "takes back \"-e 2\""),
        (udev, r#"SUBSYSTEM=="net", MODE="0600""#, "only a boot"),
        (udev, r#"SUBSYSTEM=="a", ACTION=="add""#, "only a boot"),
        (udev, r#"SUBSYSTEM=="a", RUN+="/bin/a""#, "only a boot"),
        (udev, r#"KERNEL=="a", MODE="0600""#, "only a boot"),
        (tmpfiles, "R /var/a", "only at boot"),
        (tmpfiles, "d! /var/a", "only at boot"),
        (tmpfiles, "w /proc/sys/vm/a - - - - 1", "only at boot"),
        (tmpfiles, "d %t/a", "only at boot"),
        ("/etc/crio/crio.conf.d/a", "cgroup_manager=''", "cgroup"),
        (
            "/etc/systemd/system/crio.service.d/a.conf",
            "[Service]\nExecStart=",
            "more than the unit's environment",
        ),
    ] {
        assert_reboots(&extended(&[], &[(path, text)]), why);
    }

    for (path, text, why) in [
        (SYSCTL, "vm.swappiness=1", "would keep its value"),
        (modprobe, "blacklist a", "might now load a"),
        (udev, r#"SUBSYSTEM=="a", MODE="0600""#, "would keep"),
        (tmpfiles, "d /var/a", "would stay"),
        (anchor, "a", "go on trusting"),
    ] {
        let added = extended(&[], &[(path, text)]);
        assert_eq!(added.disruption, Disruption::Live, "{}", added.reason);
        assert_reboots(&extended(&[(path, text)], &[]), why);
    }
}

#[test]
fn the_node_settles_what_only_it_can_tell() {
    let options = extended(&[], &[("/etc/modprobe.d/a.conf", "options kvm-intel a=1")]);
    let on = |path| {
        let node = Node {
            paths: vec![path],
            ..Node::default()
        };
        settle(options.clone(), &node)
    };

    assert_live(&on("/sys/module/other/initstate"), "");
    assert_reboots(&on("/sys/module/kvm_intel/initstate"), "is loaded");
    assert_reboots(&on("/usr/lib/modprobe.d/a.conf"), "the base has its own");
}

#[test]
fn audit_rules_that_are_locked_or_cannot_be_asked_reboot() {
    let verdict = extended(&[], &[("/etc/audit/rules.d/a.rules", "-w /etc/a")]);
    let with_status = |status: Option<&'static str>| {
        let mut node = running("auditd.service");
        let asked = step::argv(&["auditctl", "-s"]);
        node.outputs.extend(status.map(|status| (asked, status)));
        settle(verdict.clone(), &node)
    };

    assert_live(
        &with_status(Some("enabled 1\nfailure 1\n")),
        "run auditctl -D, run augenrules --load",
    );
    assert_reboots(&with_status(Some("enabled 2\n")), "and the audit rules are");
    assert_reboots(&with_status(None), "not known whether");
    assert_reboots(&settle(verdict, &Node::default()), "does not run auditd");
}

#[test]
fn a_new_tmpfiles_line_reboots_where_it_would_run_an_older_one_that_is_for_a_boot() {
    let verdict = extended(&[], &[("/etc/tmpfiles.d/a.conf", "d /run/a")]);
    let beside = |older: &'static str| {
        let asked = step::argv(&["systemd-tmpfiles", "--cat-config"]);
        let node = Node {
            outputs: BTreeMap::from([(asked, older)]),
            ..Node::default()
        };
        settle(verdict.clone(), &node)
    };

    for older in [
        "f+ /run/a/state",
        "d /run/b\nw+ /run/a - - - - more",
        "Z /var/run/a/data 0700",
        "d= /run/a/b",
        "w /run/a/state - - - - 0",
        "L+ /run/a/current - - - - /run/b",
        "F %t/a/state",
        "w+ /run/*/state - - - - more",
    ] {
        assert_reboots(&beside(older), "another tmpfiles line within /run/a");
    }

    for older in [
        "f+ /run/ab",
        "f+ /run/ab/%m",
        "# f+ /run/a/state",
        "f+! /run/a/state",
        "d$ /run/a/b\nR /run/a/*.lock",
    ] {
        assert_live(
            &beside(older),
            "run systemd-tmpfiles --create --prefix=/run/a",
        );
    }
    assert_reboots(&settle(verdict, &Node::default()), "not known whether");
}

#[test]
fn a_plain_service_follows_its_file_and_its_script() {
    let first = [("a.service", SERVICE), (SCRIPT, "sleep 1")];
    let second = [("a.service", SERVICE), (SCRIPT, "sleep 2")];

    assert_live(&extended(&[], &first), "daemon-reload, start a.service");
    assert_live(&extended(&first, &second), "restart a.service");
    assert_live(&extended(&second, &[]), "stop a.service, daemon-reload");

    let ended = settle(extended(&first, &second), &Node::default());
    assert_reboots(&ended, "does not run a.service");
    assert_reboots(&extended(&[], &[(SCRIPT, "a")]), "no disruption rule");
}

#[test]
fn a_script_has_a_rule_only_where_a_unit_runs_it() {
    let is_covered = |entries: &[(&str, &str)]| {
        let image = image(entries);
        let side = Side {
            record: image.record(),
            registries: &[],
            contents: &|path| contents_in(&image, path),
        };
        let is_script = |(path, _): &(&String, &Entry)| path.ends_with("a.sh");
        let (path, entry) = side.entries().find(is_script).unwrap();

        has_rule(path, entry, side, &rules(json!({"builtIn": "Extended"})))
    };

    assert!(is_covered(&[("a.service", SERVICE), (SCRIPT, "a")]));
    assert!(!is_covered(&[(SCRIPT, "a")]));
}

#[test]
fn a_unit_with_a_place_in_the_boot_is_not_simply_started() {
    for (more, why) in [
        ("[Unit]\nBefore=kubelet.service", "Before=kubelet.service"),
        ("[Unit]\nWants=other.service", "Wants=other.service"),
        ("[Unit]\nWants=reboot.target", "Wants=reboot.target"),
        ("[Unit]\nOnFailure=reboot.target", "OnFailure=reboot.target"),
        ("[Service]\nType=oneshot", "runs once at boot"),
        ("[Service]\nExecStopPost=reboot", "might run \"reboot\""),
        ("WantedBy=kubelet.service", "kubelet.service.wants"),
    ] {
        let text = format!("{SERVICE}{more}\n");
        assert_reboots(&extended(&[], &[("a.service", &text)]), why);
    }

    let rebooting = [("a.service", SERVICE), (SCRIPT, "systemctl reboot")];
    assert_reboots(&extended(&[], &rebooting), "might run");

    let awaited = Node {
        units: vec![("a.service", "Before", "shutdown.target kubelet.service")],
        ..Node::default()
    };
    let added = extended(&[], &[("a.service", SERVICE)]);
    assert_reboots(&settle(added, &awaited), "another unit waits");
}

#[test]
fn a_timer_is_started_and_its_service_is_not() {
    let timer = (
        "a.timer",
        "[Timer]\nOnCalendar=daily\n[Install]\nWantedBy=timers.target",
    );
    let service = ("a.service", "[Service]\nType=oneshot\nExecStart=/bin/a");

    assert_live(
        &extended(&[], &[timer, service]),
        "daemon-reload, start a.timer",
    );
    assert_reboots(&extended(&[], &[timer]), "no service of the configs'");
}

#[test]
fn a_timer_that_fires_once_in_a_boot_is_a_one_shot() {
    let timer = (
        "a.timer",
        "[Timer]\nOnBootSec=1\n[Install]\nWantedBy=timers.target",
    );
    let service = ("a.service", "[Service]\nExecStart=/usr/local/bin/a.sh");
    let with_script = |text| [timer, service, (SCRIPT, text)];

    assert_reboots(&extended(&[], &with_script("a")), "runs once at boot");
    assert_reboots(
        &extended(&with_script("a"), &with_script("b")),
        "runs once at boot",
    );
}

#[test]
fn two_units_with_an_order_between_them_are_not_started_together() {
    let text = format!("[Unit]\nAfter=b.service\n{SERVICE}");
    let both = [("b.service", SERVICE), ("a.service", &text)];

    assert_reboots(&extended(&[], &both), "after b.service, which changes too");
    assert_live(
        &extended(&both[..1], &both),
        "daemon-reload, start a.service",
    );
}

#[test]
fn the_kernel_is_set_up_before_the_services_that_rely_on_it() {
    let new = [
        ("/etc/chrony.conf", "b"),
        ("/etc/modules-load.d/a.conf", "ptp_kvm"),
        (SYSCTL, "vm.swappiness=1"),
        ("/etc/tmpfiles.d/a.conf", "d /run/a"),
    ];

    assert_live(
        &extended(&[], &new),
        "validate with chronyd -p, load the module ptp_kvm, set vm/swappiness, \
         run systemd-tmpfiles --create --prefix=/run/a, restart chronyd.service",
    );
}

#[test]
fn a_file_that_was_changed_by_hand_reboots_unless_nothing_keeps_what_it_said() {
    let image = image(&[(SYSCTL, "vm.swappiness=1"), ("/etc/motd", "a")]);
    let old = Side {
        record: image.record(),
        registries: &[],
        contents: &|path| contents_in(&image, path),
    };
    let drifting = |path: &str, policy| {
        let live = extended(&[], &[("/etc/issue", "a")]);
        with_drift(live, old, &[path.to_owned()], &rules(policy))
    };
    let with_own_rule = json!({"builtIn": "Extended", "files": [rule(SYSCTL, "None")]});

    assert_reboots(
        &drifting(SYSCTL, json!({"builtIn": "Extended"})),
        "was changed on the node",
    );
    assert_live(&drifting("/etc/motd", json!({"builtIn": "Extended"})), "");
    assert_live(&drifting(SYSCTL, with_own_rule), "");
    assert_live(&drifting(SYSCTL, json!({})), "");
}

#[test]
fn a_unit_of_the_base_is_disabled_live_only_if_it_has_not_run() {
    let disabled = [("old.service", "disabled")];
    let verdict = extended(&[], &disabled);
    let has_ended = Node {
        units: vec![("old.service", "InactiveExitTimestampMonotonic", "7")],
        ..Node::default()
    };

    assert_live(&settle(verdict.clone(), &Node::default()), "daemon-reload");
    assert_reboots(&settle(verdict, &has_ended), "has run since the boot");
    assert_reboots(&extended(&disabled, &[]), "might now start");
}

#[test]
fn nothing_is_reloaded_before_all_is_validated() {
    let new = [("/etc/chrony.conf", "b"), ("/etc/sudoers.d/a", "b")];

    assert_live(
        &extended(&[], &new),
        "validate with chronyd -p, validate with visudo -c -f /etc/sudoers, \
         restart chronyd.service",
    );
}

#[test]
fn a_pools_rule_beats_a_built_in_one_and_its_globs_count_by_what_they_spell() {
    let start_and_stop = json!([
        {"type": "Start", "start": {"serviceName": "b.service"}},
        {"type": "Stop", "stop": {"serviceName": "c.service"}},
    ]);
    let rules = rules(json!({
        "builtIn": "Extended",
        "files": [
            rule("/etc/containers", "Reboot"),
            rule("/etc/sysctl.d/*", "Reboot"),
            rule("/etc/sysctl.d/9?-*.conf", "None"),
            rule("/etc/**/site.conf", "Restart"),
        ],
        "units": [{"name": "a*.service", "actions": start_and_stop}],
    }));
    let adding = |name, text| between(&image(&[]), &image(&[(name, text)]), &rules);

    assert_reboots(&adding(SYSCTL, "a.b=1"), "says to reboot");
    assert_reboots(&adding("/etc/containers/policy.json", ""), "says to reboot");
    assert_live(&adding("/etc/sysctl.d/90-a.conf", "a.b=1"), "");
    assert_live(&adding("/etc/a/b/site.conf", ""), "restart a.service");
    assert_live(
        &adding("a1.service", SERVICE),
        "stop c.service, daemon-reload, start b.service",
    );
}

#[test]
fn a_malformed_glob_is_named() {
    for (policy, expected) in [
        (
            json!({"files": [rule("/etc/a**b", "None")]}),
            "spec.disruption.files[0].path: \"/etc/a**b\" is not a glob",
        ),
        (
            json!({"units": [{"name": "a*", "actions": [{"type": "None"}]}]}),
            "spec.disruption.units[0].name: \"a*\" is not a glob of units",
        ),
    ] {
        let policy = serde_json::from_value(policy).unwrap();
        let error = format!("{:#}", Rules::new(&policy).err().unwrap());

        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn echoing_the_fingerprint_is_an_answer_only_without_globs() {
    let is_echo = |path| {
        let spec = json!({"disruption": {"files": [rule(path, "None")]}});
        let spec: LayeredPoolSpec = serde_json::from_value(spec).unwrap();
        let fingerprint = spec.node_settings().fingerprint();

        answer_to(&fingerprint) == fingerprint
    };

    assert_eq!(["/etc/a", "/etc/*"].map(is_echo), [true, false]);
}

#[test]
fn an_undo_takes_back_just_what_was_begun_to_how_it_first_was() {
    let new = [
        ("/etc/modules-load.d/a.conf", "a"),
        (SYSCTL, "vm.swappiness=1"),
        ("/etc/tmpfiles.d/a.conf", "d /run/a"),
        ("a.service", SERVICE),
    ];
    let mut procedure = Procedure::of(&extended(&[], &new).steps).unwrap();
    let node = |swappiness| Node {
        outputs: BTreeMap::from([
            (read_sysctl("vm/swappiness"), swappiness),
            (
                rehearse_loading("a"),
                "insmod /lib/b.ko.xz \ninsmod /lib/a.ko.xz c=1\n",
            ),
        ]),
        ..Node::default()
    };

    for index in 0..3 {
        procedure.note_undo(index, &node("60\n")).unwrap();
    }
    assert!(!procedure.needs_reboot_to_undo());

    // As after a crash.
    for index in 0..procedure.steps.len() {
        procedure.note_undo(index, &node("1\n")).unwrap();
    }
    assert!(procedure.needs_reboot_to_undo());
    assert_eq!(
        words(&procedure.undo_steps()),
        "stop a.service, daemon-reload, run sysctl --write vm/swappiness=60, run rmmod a b"
    );
}

#[test]
fn an_earlier_release_finds_steps_that_it_knows_and_fails_at_the_first() {
    let steps = extended(&[], &[("/etc/chrony.conf", "b")]).steps;

    let stored = json!(Procedure::of(&steps).unwrap().for_earlier_releases());

    assert_eq!(
        stored,
        json!([
            {"restart": "laminate-is-too-old-for-this-change.service"},
            {"restartIfPresent": "chronyd.service"},
        ])
    );
    assert_eq!(Procedure::of(&steps[1..]), None);
}

#[test]
fn a_repair_sets_what_the_file_declares_and_skips_what_would_reboot() {
    let paths = [SYSCTL, "/etc/chrony.conf"];
    let image = image(&[(paths[0], "vm.swappiness=1"), (paths[1], "b")]);
    let current = Side {
        record: image.record(),
        registries: &[],
        contents: &|path| contents_in(&image, path),
    };
    let node = Node {
        outputs: BTreeMap::from([(read_sysctl("vm/swappiness"), "9")]),
        ..Node::default()
    };
    let rules = rules(json!({"builtIn": "Extended"}));

    let steps = repair_steps(current, &paths.map(str::to_owned), &rules, &node);

    assert_eq!(words(&steps), "set vm/swappiness");
}
