//! `laminate convert`: prints the configs in files as MachineConfigs, for `kubectl apply`.
//!
//! `input` translates them. This module checks that a cluster would take each.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::{Value, json};

use super::input::ReadArgs;
use super::input::offline::{self, DEFAULT_POOL};
use super::output::{self, Format, OutputArgs};
use crate::api::{machine_config, names, some_of};
use crate::config::files::{self, Other};
use crate::config::{self, Errors, Input, documents};

/// `kubectl apply` keeps a copy of the object in an annotation, and these have a limit.
const MAX_APPLIED_BYTES: usize = 256 << 10;
/// etcd's default limit.
const MAX_OBJECT_BYTES: usize = 1536 << 10;
const MAX_NAME_BYTES: usize = 253;

const EXAMPLES: &str = "\
Examples:
  laminate convert chrony.bu | kubectl apply -f -
  laminate convert configs/ --files-dir configs --pool infra";

/// Print Butane and Ignition files as MachineConfigs, with no cluster
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Butane, Ignition or MachineConfig files, directories of them, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The role of the configs that name none
    #[arg(long, value_name = "POOL", default_value = DEFAULT_POOL)]
    pool: String,
    #[command(flatten)]
    read: ReadArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut given = args.read.read(&args.files, &args.pool)?;
    offline::ensure_configs(&given, &args.files)?;
    offline::drop_repeats(&mut given.configs);

    let mut warnings = given.warnings;
    warnings.extend(config::check(&given.configs)?.warnings().cloned());
    check_names(&given.configs).into_result()?;

    let mut objects = Vec::new();
    for config in &given.configs {
        let object = object_of(config, &args.pool);
        warnings.extend(size_warning(config, &object));
        objects.push(object);
    }

    args.read.warn(&warnings)?;
    name_what_is_left_out(&given.others);

    output::print_encoded(&encode(&objects, args.output.output)?)?;
    Ok(ExitCode::SUCCESS)
}

fn check_names(configs: &[Input]) -> Errors {
    let mut errors = Errors::default();
    let mut by_name = BTreeMap::new();

    for config in configs {
        let title = config.title().at("/metadata/name");
        let name = &config.name;

        if !is_object_name(name) {
            errors.add(format!(
                "{title}: Kubernetes takes no name {name:?}; \
                 use up to {MAX_NAME_BYTES} lower-case letters, digits, dashes and dots"
            ));
        } else if let Some(other) = by_name.insert(name, config.file()) {
            errors.add(format!(
                "{title}: {other} has a config named {name} too, and a cluster would keep one; \
                 rename one"
            ));
        }
    }

    errors
}

fn is_object_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_label = |label: &str| {
        !label.is_empty() && label.trim_matches('-') == label && label.chars().all(is_allowed)
    };

    name.len() <= MAX_NAME_BYTES && name.split('.').all(is_label)
}

fn object_of(config: &Input, pool: &str) -> Value {
    let mut labels = config.labels.clone();
    if labels.is_empty() {
        labels.insert(names::ROLE.to_owned(), pool.to_owned());
    }

    let resource = machine_config::resource();
    let mut object = json!({
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "metadata": {"name": config.name, "labels": labels},
        "spec": config.spec,
    });

    if let Some(origin) = &config.origin
        && !origin.annotations.is_empty()
    {
        object["metadata"]["annotations"] = json!(origin.annotations);
    }
    object
}

fn size_warning(config: &Input, object: &Value) -> Option<String> {
    let bytes = object.to_string().len();

    let problem = if bytes > MAX_OBJECT_BYTES {
        "a cluster; split it, or ship large files in the base image or the Dockerfile"
    } else if bytes > MAX_APPLIED_BYTES {
        "a plain `kubectl apply`; add --server-side"
    } else {
        return None;
    };

    let title = config.title();
    Some(format!(
        "{title}: its {} KiB are too many for {problem}",
        bytes >> 10
    ))
}

/// That is no fault of the files, so it is no warning.
fn name_what_is_left_out(others: &[Other]) {
    let objects = others.iter().map(|other| &other.object);
    let with_kind = objects.filter(|object| !documents::kind(object).is_empty());
    let titles: Vec<String> = with_kind.map(files::title).collect();

    if !titles.is_empty() {
        let titles = some_of(&titles, 5);
        output::progress(&format!(
            "only MachineConfigs are printed, and not {titles}"
        ));
    }
}

/// A stream of YAML documents, or a `List` in JSON.
fn encode(objects: &[Value], format: Option<Format>) -> Result<String> {
    if format == Some(Format::Json) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        return Format::Json.encode(&list);
    }

    let mut text = String::new();
    for object in objects {
        text += "---\n";
        text += &Format::Yaml.encode(object)?;
    }
    Ok(text)
}
