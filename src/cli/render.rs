//! `laminate render`: checks and merges MachineConfigs from files, and lists the result.
//!
//! `input` reads and merges them. This module only turns the result into a report.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::input::offline::OfflineArgs;
use super::output::{self, OutputArgs};
use crate::api::{count, sha256_hex};
use crate::config::rendered::{DIRECTORY_MODE, Entry, FILE_MODE, Kind, Owner, Rendered};
use crate::config::secrets::{self, Patterns};
use crate::config::{Rendering, UnitSwitches, Written};

const EXAMPLES: &str = "\
Examples:
  laminate render configs/ --pool worker
  laminate render chrony.bu --files-dir files --strict
  kubectl get mc -o yaml | laminate render - -o json";

/// Check and merge MachineConfigs, Butane and Ignition, with no cluster
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    input: OfflineArgs,
    /// Include the own content of this Node among the files
    #[arg(long, value_name = "NODE")]
    node: Option<String>,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    /// Without the secrets, whose names only a cluster's key gives.
    name: String,
    files: BTreeMap<String, Attributes>,
    directories: BTreeMap<String, Attributes>,
    links: BTreeMap<String, String>,
    users: BTreeMap<String, User>,
    #[serde(flatten)]
    written: Written,
    #[serde(rename = "osImageURL")]
    os_image_url: Option<String>,
    warnings: Vec<String>,
}

/// Of a file or a directory. An owner given by name has no number until there is a base.
#[derive(Serialize)]
struct Attributes {
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
    mode: String,
    uid: Option<u32>,
    gid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct User {
    ssh_authorized_keys: Vec<String>,
    has_password: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let rendering = args.input.render_for(args.node.as_deref()).await?;
    args.input.read.warn(&rendering.warnings)?;

    let report = Report::new(rendering, args.input.pool())?;
    args.output.report(&report, || report.for_people())?;
    Ok(ExitCode::SUCCESS)
}

impl Report {
    fn new(rendering: Rendering, pool: &str) -> Result<Self> {
        let mut rendered = rendering.rendered;
        let mut report = Self {
            name: String::new(),
            files: BTreeMap::new(),
            directories: BTreeMap::new(),
            links: BTreeMap::new(),
            users: users(&rendered),
            written: rendering.written,
            os_image_url: rendered.os_image_url.clone(),
            warnings: rendering.warnings,
        };

        for (path, entry) in &rendered.entries {
            // A hard link to a declared file is that file under a second name.
            let entry = match &entry.kind {
                Kind::HardLink(target) => rendered.entries.get(target).unwrap_or(entry),
                _ => entry,
            };
            report.add_entry(path.clone(), entry);
        }

        let no_extra_paths: [&str; 0] = [];
        secrets::leave_out(&mut rendered, &Patterns::new(&no_extra_paths)?)?;
        report.name = rendered.name(pool);

        Ok(report)
    }

    fn add_entry(&mut self, path: String, entry: &Entry) {
        match &entry.kind {
            Kind::File(bytes) | Kind::Appended(bytes) => {
                let mut file = Attributes::new(entry, FILE_MODE);
                file.sha256 = Some(sha256_hex(bytes));
                self.files.insert(path, file);
            }
            Kind::Directory => {
                let directory = Attributes::new(entry, DIRECTORY_MODE);
                self.directories.insert(path, directory);
            }
            Kind::Link(target) | Kind::HardLink(target) => {
                self.links.insert(path, target.clone());
            }
            Kind::Secret(_) | Kind::Absent | Kind::Unmasked => {}
        }
    }

    fn for_people(&self) -> String {
        let mut rows = Vec::new();
        for (path, directory) in &self.directories {
            rows.push(row("directory", path, &directory.detail()));
        }
        for (path, file) in &self.files {
            rows.push(row("file", path, &file.detail()));
        }
        for (path, target) in &self.links {
            rows.push(row("link", path, &format!("-> {target}")));
        }
        for (name, unit) in &self.written.units {
            rows.push(row("unit", name, unit_state(unit)));
        }
        for (name, user) in &self.users {
            rows.push(row("user", name, &user.detail()));
        }
        rows.extend(self.system_rows());

        let table = output::table(&["KIND", "NAME", "DETAIL"], rows);
        format!("{}\n\n{table}", output::one_line(&self.name))
    }

    fn system_rows(&self) -> Vec<Vec<String>> {
        let written = &self.written;

        let mut rows = Vec::new();
        for argument in &written.kernel_arguments {
            rows.push(row("kernel argument", argument, ""));
        }
        for name in &written.extensions {
            rows.push(row("extension", name, ""));
        }

        if let Some(kernel) = &written.kernel_type
            && !kernel.is_empty()
        {
            rows.push(row("kernel", kernel, ""));
        }
        if written.fips == Some(true) {
            rows.push(row("fips", "true", ""));
        }
        if let Some(url) = &self.os_image_url {
            rows.push(row("base", url, ""));
        }
        rows
    }
}

impl Attributes {
    fn new(entry: &Entry, default_mode: u32) -> Self {
        Self {
            sha256: None,
            mode: format!("{:04o}", entry.mode.unwrap_or(default_mode)),
            uid: owner_id(entry.user.as_ref()),
            gid: owner_id(entry.group.as_ref()),
            user: owner_name(entry.user.as_ref()),
            group: owner_name(entry.group.as_ref()),
        }
    }

    fn detail(&self) -> String {
        let user = name_or_id(self.user.as_deref(), self.uid);
        let group = name_or_id(self.group.as_deref(), self.gid);
        let hash = self.sha256.as_deref().unwrap_or_default();

        format!("{} {user}:{group} {hash:.12}", self.mode)
    }
}

impl User {
    fn detail(&self) -> String {
        let keys = count(self.ssh_authorized_keys.len(), "SSH key");

        if self.has_password {
            format!("{keys}, password")
        } else {
            keys
        }
    }
}

fn users(rendered: &Rendered) -> BTreeMap<String, User> {
    let mut users = BTreeMap::new();
    for (name, declared) in &rendered.users {
        let user = User {
            ssh_authorized_keys: declared.ssh_keys.iter().cloned().collect(),
            has_password: declared.password.is_some(),
        };
        users.insert(name.clone(), user);
    }
    users
}

fn owner_id(owner: Option<&Owner>) -> Option<u32> {
    match owner {
        None => Some(0),
        Some(Owner::Id(id)) => Some(*id),
        Some(Owner::Name(_)) => None,
    }
}

fn owner_name(owner: Option<&Owner>) -> Option<String> {
    match owner {
        Some(Owner::Name(name)) => Some(name.clone()),
        _ => None,
    }
}

fn name_or_id(name: Option<&str>, id: Option<u32>) -> String {
    match name {
        Some(name) => name.to_owned(),
        None => id.unwrap_or(0).to_string(),
    }
}

fn unit_state(unit: &UnitSwitches) -> &'static str {
    if unit.mask {
        return "masked";
    }

    match unit.enabled {
        Some(true) => "enabled",
        Some(false) => "disabled",
        None => "as in the base",
    }
}

fn row(kind: &str, name: &str, detail: &str) -> Vec<String> {
    vec![kind.to_owned(), name.to_owned(), detail.to_owned()]
}
