//! The page of the extended disruption rules, from their table.

use super::{code_list, table};
use crate::api::disruption::Disruption;
use crate::plan::disruption::formats::{BOOT_SYSCTLS, KUBELET_SYSCTLS};
use crate::plan::disruption::services::{BOOT_KEYS, REBOOT_WORDS};
use crate::plan::disruption::table::{Row, TABLE};

pub fn page() -> Vec<String> {
    let kubelets = KUBELET_SYSCTLS.map(|(key, value)| format!("{key}={value}"));

    vec![
        "# Extended disruption rules".to_owned(),
        "To see whether an edit will reboot, find its path below, or ask:".to_owned(),
        "```sh\nlaminate plan worker -f 50-sysctl.yaml\n```".to_owned(),
        "These rules apply under `spec.disruption.builtIn: Extended`, to what neither the pool's rules \
         nor the MCO's cover.\n[Disruption](../disruption.md) explains them, and has the rules for units."
            .to_owned(),
        "## Files".to_owned(),
        table(
            ["Rule", "Paths", "What the node does", "It reboots if"],
            TABLE.iter().map(cells).collect(),
        ),
        "## Sysctls that reboot".to_owned(),
        format!("Whatever their value: {}.", code_list(BOOT_SYSCTLS)),
        format!(
            "With any value but the one that the kubelet wants: {}.",
            code_list(kubelets)
        ),
        "## Units that are not plain".to_owned(),
        format!("Those that set any of {}.", code_list(BOOT_KEYS)),
        format!(
            "Those whose commands or scripts hold any of {}.",
            code_list(REBOOT_WORDS)
        ),
    ]
}

fn cells(row: &Row) -> [String; 4] {
    let (mut does, mut reboots) = (Vec::new(), Vec::new());

    if row.disruption == Disruption::Drain {
        does.push("drain".to_owned());
    }
    does.extend(row.steps.iter().map(ToString::to_string));

    if let Some(format) = row.format {
        let (done, doubt) = format.summary();
        does.extend(done.map(str::to_owned));
        reboots.push(doubt.to_owned());
    }
    if let Some((kinds, why)) = row.reboots {
        let kinds: Vec<String> = kinds.iter().map(|kind| format!("{kind:?}")).collect();
        let kinds = kinds.join(" or ").to_lowercase();
        reboots.push(format!("a file is {kinds}, since {why}"));
    }
    if !row.boot_words.is_empty() {
        reboots.push(format!("the file names {}", code_list(row.boot_words)));
    }
    if row.hides_base {
        reboots.push("a file of the same name is under `/usr/lib`".to_owned());
    }
    reboots.extend(row.unless.iter().map(ToString::to_string));

    [
        row.name.to_owned(),
        code_list(row.paths),
        does.join("; "),
        reboots.join("; "),
    ]
}
