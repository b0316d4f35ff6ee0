//! `sysctl.d`: a key that is added or changed is set, unless only a boot can do that safely.

use std::collections::BTreeMap;

use super::{Edit, is_name};
use crate::plan::disruption::conditions::Condition;
use crate::plan::disruption::rules::Rule;
use crate::plan::disruption::step::Step;

/// Keys that a running node takes otherwise than a booting one, or cannot take back.
pub const BOOT_SYSCTLS: [&str; 17] = [
    "fs/nr_open",
    "kernel/kexec_load_disabled",
    "kernel/modules_disabled",
    "kernel/randomize_va_space",
    "kernel/unprivileged_bpf_disabled",
    "kernel/yama/ptrace_scope",
    "net/*/conf/*/disable_ipv6",
    "net/*/conf/*/forwarding",
    "net/*/conf/default/*",
    "net/*/neigh/default/[!g]*",
    "net/core/default_qdisc",
    "net/core/rps_default_mask",
    "net/ipv4/ip_forward",
    "vm/*hugepages*",
    "vm/*_bytes",
    "vm/mmap_rnd_*",
    "vm/overcommit_kbytes",
];

/// A kubelet that starts sets these, or refuses to run with other values.
pub const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("kernel/keys/root_maxbytes", "25000000"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
];

pub fn read(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    let (old, new) = (sysctls(&edit.old), sysctls(&edit.new));
    if let Some(key) = old.keys().find(|key| !new.contains_key(*key)) {
        return Err(format!("{key} would keep its value"));
    }

    let mut keys = Vec::new();
    for (key, value) in new {
        if old.get(&key) == Some(&value) {
            continue;
        }
        check_live_sysctl(&key, value)?;

        rule.unless.push(Condition::NoSysctl(key.clone()));
        keys.push(key);
    }

    if !keys.is_empty() {
        rule.steps.push(Step::SetSysctls(keys));
    }
    Ok(())
}

/// Each key, spelt with slashes, and its last value. A line without one excepts its key from globs.
fn sysctls(lines: &[String]) -> BTreeMap<String, Option<&str>> {
    let mut values = BTreeMap::new();

    for line in lines {
        let (key, value) = match line.split_once('=') {
            Some((key, value)) => (key, Some(value.trim())),
            None => (line.as_str(), None),
        };
        values.insert(with_slashes(key.trim().trim_start_matches('-')), value);
    }
    values
}

/// Where dots part a key, a slash stands for a dot in a name, as in `net.ipv4.conf.eth0/1.proxy_arp`.
pub fn with_slashes(key: &str) -> String {
    let first_separator = key.chars().find(|c| matches!(c, '.' | '/'));
    if first_separator == Some('/') {
        return key.trim_start_matches('/').to_owned();
    }

    let swap = |c| match c {
        '.' => '/',
        '/' => '.',
        other => other,
    };
    key.chars().map(swap).collect()
}

fn check_live_sysctl(key: &str, value: Option<&str>) -> Result<(), String> {
    let is_one_key = key.contains('/') && key.split('/').all(is_name);
    let Some(value) = value.filter(|_| is_one_key) else {
        return Err(format!("{key} is not one key with a value"));
    };

    let has_key = |pattern| glob::Pattern::new(pattern).is_ok_and(|glob| glob.matches(key));
    if BOOT_SYSCTLS.into_iter().any(has_key) {
        return Err(format!("{key} is safely set only at boot"));
    }

    match KUBELET_SYSCTLS.iter().find(|(known, _)| *known == key) {
        Some((_, wanted)) if *wanted != value => {
            Err(format!("a kubelet that starts wants {key} at {wanted}"))
        }
        _ => Ok(()),
    }
}
