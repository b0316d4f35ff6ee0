//! What the step `rules` writes in its two edits, and how the effect of each rule is seen.

use super::live::kubelet_config;

pub const SYSCTL_FILE: &str = "/etc/sysctl.d/60-rules.conf";
/// A file that no config has sets this to 0. It comes with a module.
pub const NODES_OWN_SYSCTL: &str = "net.bridge.bridge-nf-call-arptables";

const SCRIPT: &str = "/usr/local/bin/rules.sh";
const SWITCHED: &str = "[Service]\nExecStart=/usr/bin/sleep infinity\n";

pub struct Case {
    /// By path, or by a unit's name.
    pub files: Vec<(&'static str, String)>,
    /// A script that succeeds once the files are in effect.
    pub effect: String,
    /// Whether this edit brings the effect about.
    pub is_new: bool,
}

fn case(files: &[(&'static str, &str)], effect: &str) -> Case {
    let files = files
        .iter()
        .map(|(path, text)| (*path, format!("{text}\n")));

    Case {
        files: files.collect(),
        effect: effect.to_owned(),
        is_new: true,
    }
}

pub fn service(command: &str) -> String {
    format!("[Service]\nType=exec\nExecStart={command}\n[Install]\nWantedBy=multi-user.target\n")
}

/// All is added, with no drain.
pub fn first(anchor: &str) -> Vec<Case> {
    let mut cases = in_both(anchor);
    cases.extend([
        sysctls(17),
        script("first"),
        case(
            &[("/etc/audit/rules.d/gone.rules", "-w /etc/shells -k gone")],
            "auditctl -l | grep gone",
        ),
        case(
            &[("rules-gone.service", &service("/usr/bin/sleep 8888"))],
            "pgrep --full 'sleep 888[8]'",
        ),
        case(
            &[
                ("rules-switched.service", SWITCHED),
                ("/etc/rules/a/b.on", ""),
            ],
            "systemctl is-active rules-switched.service",
        ),
    ]);
    cases
}

/// Some is changed and some removed, and the kubelet and containerd get drop-ins.
pub fn second(anchor: &str) -> Vec<Case> {
    let mut cases = in_both(anchor);
    for case in &mut cases {
        case.is_new = false;
    }

    cases.extend([
        sysctls(18),
        script("second"),
        case(&[], "test -z \"$(auditctl -l | grep gone)\""),
        case(&[], "test -z \"$(pgrep --full 'sleep 888[8]')\""),
        case(
            &[
                ("rules-switched.service", SWITCHED),
                ("/etc/rules/a/b.on", ""),
                ("/etc/motd.d/a.off", ""),
            ],
            "test \"$(systemctl is-active rules-switched.service)\" = inactive",
        ),
        case(
            &[(
                "/etc/kubernetes/kubelet.conf.d/45-rules.conf",
                &kubelet_config("healthzPort: 10299"),
            )],
            &listens(10299),
        ),
        case(
            &[(
                "/etc/containerd/conf.d/45-rules.toml",
                "version = 2\n[metrics]\naddress = \"127.0.0.1:10298\"",
            )],
            &listens(10298),
        ),
        environment("/etc/systemd/system/kubelet.service.d/a.conf", "kubelet"),
        environment(
            "/etc/systemd/system/containerd.service.d/a.conf",
            "containerd",
        ),
    ]);
    cases
}

fn in_both(anchor: &str) -> Vec<Case> {
    let timer = "[Timer]\nOnActiveSec=1\nOnUnitActiveSec=1h\nAccuracySec=1\n\
                 [Install]\nWantedBy=timers.target";
    let timed = "[Service]\nType=oneshot\nExecStart=/usr/bin/touch /run/rules-timed";
    let anchor_line = anchor.lines().nth(1).unwrap_or_default();

    vec![
        case(
            &[
                ("/etc/modules-load.d/rules.conf", "nbd"),
                ("/etc/modprobe.d/rules.conf", "options nbd nbds_max=3"),
            ],
            "grep -x 3 /sys/module/nbd/parameters/nbds_max",
        ),
        case(
            &[("/etc/modules-load.d/bridge.conf", "br_netfilter")],
            &format!("sysctl --values {NODES_OWN_SYSCTL} | grep -x 0"),
        ),
        case(
            &[("/etc/modprobe.d/ban.conf", "install dummy /bin/false")],
            "modprobe --dry-run --verbose dummy | grep /bin/false",
        ),
        case(
            &[(
                "/etc/udev/rules.d/70-rules.rules",
                r#"SUBSYSTEM=="block", KERNEL=="vda", SYMLINK+="rules-disk""#,
            )],
            "test -b /dev/rules-disk",
        ),
        case(
            &[("/etc/tmpfiles.d/rules.conf", "d /run/rules-made 0711")],
            "stat --format=%a /run/rules-made | grep -x 711",
        ),
        case(
            &[("/etc/audit/rules.d/rules.rules", "-w /etc/hosts -k kept")],
            "auditctl -l | grep kept",
        ),
        case(
            &[("/etc/chrony/conf.d/rules.conf", "local stratum 7")],
            "chronyc -n tracking | grep 'Stratum *: 7'",
        ),
        case(
            &[("/etc/ssh/sshd_config.d/rules.conf", "Port 2200")],
            &listens(2200),
        ),
        case(
            &[(
                "/etc/systemd/journald.conf.d/rules.conf",
                "[Journal]\nSystemMaxUse=77M",
            )],
            "journalctl --boot --unit=systemd-journald.service | grep -E 'max 77(.0)?M'",
        ),
        case(
            &[("/usr/local/share/ca-certificates/rules.crt", anchor)],
            &format!("grep -F -e '{anchor_line}' /etc/ssl/certs/ca-certificates.crt"),
        ),
        case(
            &[("/etc/profile.d/rules.sh", "export RULES=read")],
            "bash --login -c env </dev/null | grep RULES=read",
        ),
        case(
            &[("/etc/sudoers.d/rules", "core ALL=NOPASSWD: /usr/bin/true")],
            "sudo --list --other-user=core </dev/null | grep /usr/bin/true",
        ),
        case(
            &[("rules-timed.timer", timer), ("rules-timed.service", timed)],
            "test -e /run/rules-timed",
        ),
    ]
}

/// Two of them belong to a namespace. A later file has the last word on the fourth.
fn sysctls(swappiness: u32) -> Case {
    let keys = "vm.swappiness kernel.msgmax net.ipv4.tcp_fin_timeout vm.vfs_cache_pressure";
    let text = format!(
        "vm.swappiness = {swappiness}\nkernel.msgmax = 4444\nnet.ipv4.tcp_fin_timeout = 44\n\
         vm.vfs_cache_pressure = {swappiness}"
    );

    case(
        &[
            (SYSCTL_FILE, &text),
            ("/etc/sysctl.d/99-rules.conf", "vm.vfs_cache_pressure = 99"),
        ],
        &format!("sysctl --values {keys} | xargs | grep -x '{swappiness} 4444 44 99'"),
    )
}

fn script(word: &str) -> Case {
    let text = format!("echo {word} >/run/rules-said; exec sleep infinity");
    let unit = service(&format!("/usr/bin/bash {SCRIPT}"));

    case(
        &[(SCRIPT, &text), ("rules-script.service", &unit)],
        &format!("grep {word} /run/rules-said; systemctl is-active rules-script.service"),
    )
}

fn environment(path: &'static str, unit: &str) -> Case {
    let process = format!("$(systemctl show --value --property=MainPID {unit})");

    case(
        &[(path, "[Service]\nEnvironment=RULES=set")],
        &format!("grep --null-data RULES=set /proc/{process}/environ"),
    )
}

fn listens(port: u16) -> String {
    format!("ss --no-header --listening --tcp --numeric 'sport = {port}' | grep LISTEN")
}
