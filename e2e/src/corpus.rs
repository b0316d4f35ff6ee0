//! The corpus of public MachineConfigs, and how many of them the built-in rules add with no reboot.
//!
//! `make bench` prints that count, and a test holds it.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use crate::objects::{self, items};
use crate::{Run, Sandbox, tools};

pub fn machine_configs_in(yaml: &str) -> Vec<&str> {
    let is_kind = |line: &str| line.trim_end() == "kind: MachineConfig";

    let mut documents: Vec<&str> = yaml.split("\n---").collect();
    documents.retain(|document| document.lines().any(is_kind));
    documents
}

/// The valid ones with files or units, and no kernel argument, extension, kernel type or FIPS.
pub fn configs_of_files_and_units(sandbox: &Sandbox) -> Result<Vec<String>> {
    let mut configs = Vec::new();

    for entry in fs::read_dir(tools::shared("corpus")?.join("machineconfigs"))? {
        let yaml = fs::read_to_string(entry?.path())?;

        for document in machine_configs_in(&yaml) {
            let mut render = sandbox.laminate(&["render", "-", "-o", "json"])?;
            let outcome = render.outcome_with(document.as_bytes())?;

            if outcome.code == Some(0) && is_counted(&serde_json::from_str(&outcome.stdout)?) {
                configs.push(document.to_owned());
            }
        }
    }

    Ok(configs)
}

fn is_counted(rendered: &Value) -> bool {
    let has = |field: &str| {
        rendered[field]
            .as_object()
            .is_some_and(|map| !map.is_empty())
    };
    let is_usual_kernel = matches!(rendered["kernelType"].as_str(), None | Some("" | "default"));

    (has("files") || has("units"))
        && items(&rendered["kernelArguments"]).is_empty()
        && items(&rendered["extensions"]).is_empty()
        && is_usual_kernel
        && rendered["fips"] != true
}

/// The offline preview of each config that an empty pool would take with no reboot.
pub fn added_live(sandbox: &Sandbox, configs: &[String], built_in: &str) -> Result<Vec<Value>> {
    // It selects a config of any role, or of none.
    let mut pool = objects::pool("worker");
    let any = json!({"key": "no-such-label", "operator": "DoesNotExist"});
    pool["spec"]["machineConfigSelector"] = json!({"matchExpressions": [any]});
    let settings = objects::layered_pool("worker", json!({"disruption": {"builtIn": built_in}}));
    let pool = sandbox.write("pool.yaml", format!("{pool}\n---\n{settings}\n"))?;

    let mut previews = Vec::new();
    for config in configs {
        let file = sandbox.write("config.yaml", config)?;
        let mut plan = sandbox.laminate(&["plan", "worker", "-o", "json", "--before"])?;
        plan.arg(&pool).arg("-f").arg(&pool).arg(file);

        let preview = plan.json()?[0].take();
        if preview["disruption"] == "Live" || preview["disruption"] == "Drain" {
            previews.push(preview);
        }
    }

    Ok(previews)
}
