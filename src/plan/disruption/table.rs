//! The extended rules for files, as data. `docs/reference/disruption.md` is made from it.
//!
//! `extended` applies a row to a change. `formats` reads the files whose lines matter, and
//! `services` has the rules for units.

use std::sync::LazyLock;

use super::conditions::Condition;
use super::formats::Format;
use super::step::{SYSTEMD_SYSCTL, Step, argv};
use crate::api::disruption::Disruption;

pub struct Row {
    #[cfg_attr(not(test), expect(dead_code, reason = "only the reference shows it"))]
    pub name: &'static str,
    /// Globs, in which `*` stays within one directory.
    pub paths: &'static [&'static str],
    pub disruption: Disruption,
    pub steps: Vec<Step>,
    pub unless: Vec<Condition>,
    /// How its lines are read, for further steps and conditions.
    pub format: Option<Format>,
    /// Whether a file here hides one of its name under `/usr/lib`.
    pub hides_base: bool,
    /// The kinds of change that reboot, and why.
    pub reboots: Option<(&'static [ChangeKind], &'static str)>,
    /// A file with one of these words reboots, since running containers would keep the old setting.
    pub boot_words: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Added,
    Changed,
    Removed,
}

const KUBELET_WORDS: &[&str] = &[
    "cgroup",
    "cpu-manager",
    "cpuManager",
    "memory-manager",
    "memoryManager",
    "reserved-cpus",
    "reservedSystemCPUs",
    "root-dir",
    "topology-manager",
    "topologyManager",
];
const RUNTIME_WORDS: &[&str] = &[
    "cgroup",
    "cpuset",
    "default_runtime",
    "root",
    "snapshotter",
    "storage",
    "workloads",
];

/// The first row that has a path is its rule.
pub static TABLE: LazyLock<Vec<Row>> = LazyLock::new(|| {
    [kernel(), services(), containers(), read_at_each_use()]
        .into_iter()
        .flatten()
        .collect()
});

fn kernel() -> Vec<Row> {
    let reading = |format, programs: &[&str], row: Row| Row {
        format: Some(format),
        unless: lacking(programs),
        hides_base: true,
        ..row
    };

    vec![
        reading(
            Format::Sysctl,
            &["sysctl", SYSTEMD_SYSCTL],
            live("Sysctls", &["/etc/sysctl.d/*.conf"]),
        ),
        reading(
            Format::ModulesLoad,
            &["modprobe", "sysctl", SYSTEMD_SYSCTL],
            live("Modules to load", &["/etc/modules-load.d/*.conf"]),
        ),
        reading(
            Format::Modprobe,
            &["modprobe"],
            live("Module options and bans", &["/etc/modprobe.d/*.conf"]),
        ),
        reading(
            Format::Udev,
            &["udevadm"],
            live("udev rules", &["/etc/udev/rules.d/*.rules"]),
        ),
        reading(
            Format::Tmpfiles,
            &["systemd-tmpfiles"],
            live("tmpfiles", &["/etc/tmpfiles.d/*.conf"]),
        ),
        Row {
            format: Some(Format::Audit),
            steps: vec![run(&["auditctl", "-D"]), run(&["augenrules", "--load"])],
            unless: [
                lacking(&["augenrules"]),
                vec![not_running(&["auditd.service"]), Condition::AuditLocked],
            ]
            .concat(),
            ..live("Audit rules", &["/etc/audit/rules.d/*.rules"])
        },
    ]
}

fn services() -> Vec<Row> {
    const SSHD: &[&str] = &["sshd.service", "ssh.service"];

    // On Debian, this name is an alias of chrony.service.
    let mut chrony = restarting("chronyd.service", live("chrony", CHRONY_FILES));
    chrony.steps.insert(0, validate(&["chronyd", "-p"]));
    // On a cloud, CoreOS boots with a copy of the base's file that names the cloud's server.
    let copy = "/run/coreos/platform-chrony.conf".to_owned();
    chrony.unless.push(Condition::ReadsInstead(copy));

    let journald_files = &[
        "/etc/systemd/journald.conf",
        "/etc/systemd/journald.conf.d/*.conf",
    ];
    let mut journald = restarting("systemd-journald.service", live("journald", journald_files));
    journald.steps.push(run(&["journalctl", "--flush"]));
    journald.unless.extend(lacking(&["journalctl"]));

    let timesyncd_files = &[
        "/etc/systemd/timesyncd.conf",
        "/etc/systemd/timesyncd.conf.d/*.conf",
    ];
    let timesyncd = live("timesyncd", timesyncd_files);

    let mut sshd = live(
        "sshd",
        &["/etc/ssh/sshd_config", "/etc/ssh/sshd_config.d/*.conf"],
    );
    sshd.steps.push(validate(&["sshd", "-t"]));
    let reloads = SSHD
        .iter()
        .map(|unit| Step::ReloadIfPresent((*unit).to_owned()));
    sshd.steps.extend(reloads);
    sshd.unless.push(not_running(SSHD));

    vec![
        chrony,
        restarting("systemd-timesyncd.service", timesyncd),
        sshd,
        journald,
    ]
}

const CHRONY_FILES: &[&str] = &[
    "/etc/chrony.conf",
    "/etc/chrony.d/*",
    "/etc/chrony/chrony.conf",
    "/etc/chrony/conf.d/*.conf",
    "/etc/chrony/sources.d/*.sources",
];

fn containers() -> Vec<Row> {
    let drop_ins = |unit, boot_words, row: Row| Row {
        disruption: Disruption::Drain,
        boot_words,
        ..restarting(unit, row)
    };
    let environment = |unit, boot_words, row: Row| Row {
        format: Some(Format::Environment),
        ..drop_ins(unit, boot_words, row)
    };
    // The daemon compiles the bundle whenever it writes files. A runtime reads it once.
    let anchors = |program, row: Row| Row {
        steps: ["crio.service", "containerd.service"]
            .map(|unit| Step::RestartIfRunning(unit.to_owned()))
            .into(),
        unless: lacking(&[program]),
        reboots: Some((
            &[ChangeKind::Changed, ChangeKind::Removed],
            "running programs would go on trusting the old certificate",
        )),
        ..row
    };

    let kubelet_files = &[
        "/etc/kubernetes/kubelet.conf.d/*.conf",
        "/etc/openshift/kubelet.conf.d/*.conf",
        "/etc/default/kubelet",
        "/etc/sysconfig/kubelet",
    ];
    vec![
        drop_ins(
            "kubelet.service",
            KUBELET_WORDS,
            live("The kubelet's drop-ins", kubelet_files),
        ),
        drop_ins(
            "crio.service",
            RUNTIME_WORDS,
            live("CRI-O's drop-ins", &["/etc/crio/crio.conf.d/*"]),
        ),
        drop_ins(
            "containerd.service",
            RUNTIME_WORDS,
            live("containerd's drop-ins", &["/etc/containerd/conf.d/*.toml"]),
        ),
        environment(
            "kubelet.service",
            KUBELET_WORDS,
            live(
                "The kubelet's environment",
                &["/etc/systemd/system/kubelet.service.d/*.conf"],
            ),
        ),
        environment(
            "crio.service",
            RUNTIME_WORDS,
            live(
                "CRI-O's environment",
                &["/etc/systemd/system/crio.service.d/*.conf"],
            ),
        ),
        environment(
            "containerd.service",
            RUNTIME_WORDS,
            live(
                "containerd's environment",
                &["/etc/systemd/system/containerd.service.d/*.conf"],
            ),
        ),
        anchors(
            "update-ca-trust",
            live(
                "CA anchors, as on Fedora",
                &["/etc/pki/ca-trust/source/anchors/*"],
            ),
        ),
        anchors(
            "update-ca-certificates",
            live(
                "CA anchors, as on Debian",
                &["/usr/local/share/ca-certificates/*.crt"],
            ),
        ),
    ]
}

fn read_at_each_use() -> Vec<Row> {
    let login_files = &[
        "/etc/bash.bashrc",
        "/etc/bashrc",
        "/etc/csh.cshrc",
        "/etc/csh.login",
        "/etc/issue",
        "/etc/issue.d/*",
        "/etc/issue.net",
        "/etc/login.defs",
        "/etc/motd",
        "/etc/motd.d/*",
        "/etc/pam.d/*",
        "/etc/profile",
        "/etc/profile.d/*",
        "/etc/securetty",
        "/etc/security/*.conf",
        "/etc/security/limits.d/*.conf",
        "/etc/shells",
    ];
    let tool_files = &[
        "/etc/logrotate.conf",
        "/etc/logrotate.d/*",
        "/etc/ssh/ssh_config",
        "/etc/ssh/ssh_config.d/*.conf",
        "/etc/systemd/coredump.conf",
        "/etc/systemd/coredump.conf.d/*.conf",
    ];

    vec![
        live("Files read at login", login_files),
        Row {
            // With the file named, visudo accepts the modes that sudo does.
            steps: vec![validate(&["visudo", "-c", "-f", "/etc/sudoers"])],
            ..live("sudo", &["/etc/sudoers", "/etc/sudoers.d/*"])
        },
        live("Files read at each run", tool_files),
        live(
            "NetworkManager's scripts for a link that goes down",
            &["/etc/NetworkManager/dispatcher.d/pre-down.d/*"],
        ),
        Row {
            unless: vec![Condition::Running("NetworkManager.service".to_owned())],
            ..live(
                "NetworkManager's other scripts, which a boot would run",
                &["/etc/NetworkManager/dispatcher.d/*"],
            )
        },
    ]
}

fn live(name: &'static str, paths: &'static [&'static str]) -> Row {
    Row {
        name,
        paths,
        disruption: Disruption::Live,
        steps: Vec::new(),
        unless: Vec::new(),
        format: None,
        hides_base: false,
        reboots: None,
        boot_words: &[],
    }
}

/// Nothing tells whether a boot would start a unit that is not running.
fn restarting(unit: &str, row: Row) -> Row {
    Row {
        steps: vec![Step::RestartIfPresent(unit.to_owned())],
        unless: vec![not_running(&[unit])],
        ..row
    }
}

fn lacking(programs: &[&str]) -> Vec<Condition> {
    argv(programs)
        .into_iter()
        .map(Condition::NoProgram)
        .collect()
}

fn not_running(units: &[&str]) -> Condition {
    Condition::NotRunning(argv(units))
}

fn run(words: &[&str]) -> Step {
    Step::Run(argv(words))
}

fn validate(words: &[&str]) -> Step {
    Step::Validate(argv(words))
}
