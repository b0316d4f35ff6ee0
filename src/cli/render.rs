//! `laminate render`

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::input::OfflineArgs;
use super::output::{self, OutputArgs};
use crate::api::sha256_hex;
use crate::config::rendered::{DIRECTORY_MODE, Entry, FILE_MODE, Kind, Owner};
use crate::config::secrets::{self, Patterns};
use crate::config::{Rendering, Written};

/// Check and merge MachineConfigs, with no cluster
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  laminate render configs/ --pool worker\n  kubectl get mc -o yaml | laminate render - -o json"
)]
pub struct Args {
    #[command(flatten)]
    input: OfflineArgs,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Shown {
    /// Without the secrets, whose names only a cluster's key gives.
    name: String,
    files: BTreeMap<String, Node>,
    directories: BTreeMap<String, Node>,
    links: BTreeMap<String, String>,
    users: BTreeMap<String, User>,
    #[serde(flatten)]
    written: Written,
    #[serde(rename = "osImageURL")]
    os_image_url: Option<String>,
    warnings: Vec<String>,
}

/// An owner given by name has no number until there is a base.
#[derive(Serialize)]
struct Node {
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
    let Rendering {
        mut rendered,
        written,
        warnings,
        ..
    } = args.input.render().await?;
    warnings.iter().for_each(|warning| output::warning(warning));
    let (mut files, mut directories, mut links) =
        (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for (path, entry) in &rendered.entries {
        // A hard link to a declared file is that file under a second name.
        let entry = match &entry.kind {
            Kind::HardLink(target) => rendered.entries.get(target).unwrap_or(entry),
            _ => entry,
        };
        match &entry.kind {
            Kind::File(bytes) | Kind::Appended(bytes) => {
                drop(files.insert(path.clone(), node(entry, Some(bytes))))
            }
            Kind::Directory => drop(directories.insert(path.clone(), node(entry, None))),
            Kind::Link(target) | Kind::HardLink(target) => {
                drop(links.insert(path.clone(), target.clone()))
            }
            Kind::Secret(_) | Kind::Absent | Kind::Unmasked => {}
        }
    }
    let users = rendered.users.iter().map(|(name, user)| {
        (
            name.clone(),
            User {
                ssh_authorized_keys: user.ssh_keys.iter().cloned().collect(),
                has_password: user.password.is_some(),
            },
        )
    });
    let users = users.collect();
    secrets::leave_out(&mut rendered, &Patterns::new(&[""; 0])?)?;
    let name = rendered.name(args.input.pool());
    let shown = Shown {
        name,
        files,
        directories,
        links,
        users,
        written,
        os_image_url: rendered.os_image_url,
        warnings,
    };
    args.output.report(&shown, || for_people(&shown))?;
    Ok(ExitCode::SUCCESS)
}

fn node(entry: &Entry, bytes: Option<&[u8]>) -> Node {
    let split = |owner: &Option<Owner>| match owner {
        None => (Some(0), None),
        Some(Owner::Id(id)) => (Some(*id), None),
        Some(Owner::Name(name)) => (None, Some(name.clone())),
    };
    let ((uid, user), (gid, group)) = (split(&entry.user), split(&entry.group));
    let mode = entry.mode.unwrap_or(if bytes.is_some() {
        FILE_MODE
    } else {
        DIRECTORY_MODE
    });
    Node {
        sha256: bytes.map(sha256_hex),
        mode: format!("{mode:04o}"),
        uid,
        gid,
        user,
        group,
    }
}

fn for_people(shown: &Shown) -> String {
    let mut rows: Vec<Vec<String>> = Vec::new();
    let mut row = |kind: &str, name: &str, detail: String| {
        rows.push(vec![kind.to_owned(), name.to_owned(), detail])
    };
    for (kind, nodes) in [("directory", &shown.directories), ("file", &shown.files)] {
        for (path, node) in nodes {
            let who = |name: &Option<String>, id: Option<u32>| {
                name.clone().unwrap_or_else(|| id.unwrap_or(0).to_string())
            };
            let hash = node.sha256.as_deref().unwrap_or_default();
            row(
                kind,
                path,
                format!(
                    "{} {}:{} {hash:.12}",
                    node.mode,
                    who(&node.user, node.uid),
                    who(&node.group, node.gid)
                ),
            );
        }
    }
    shown
        .links
        .iter()
        .for_each(|(path, target)| row("link", path, format!("-> {target}")));
    for (name, unit) in &shown.written.units {
        let state = match (unit.mask, unit.enabled) {
            (true, _) => "masked",
            (false, Some(true)) => "enabled",
            (false, Some(false)) => "disabled",
            (false, None) => "as in the base",
        };
        row("unit", name, state.to_owned());
    }
    for (name, user) in &shown.users {
        let password = if user.has_password { ", password" } else { "" };
        row(
            "user",
            name,
            format!(
                "{}{password}",
                crate::api::count(user.ssh_authorized_keys.len(), "SSH key")
            ),
        );
    }
    shown
        .written
        .kernel_arguments
        .iter()
        .for_each(|argument| row("kernel argument", argument, String::new()));
    shown
        .written
        .extensions
        .iter()
        .for_each(|name| row("extension", name, String::new()));
    shown
        .written
        .kernel_type
        .iter()
        .filter(|kind| !kind.is_empty())
        .for_each(|kind| row("kernel", kind, String::new()));
    shown
        .written
        .fips
        .iter()
        .filter(|fips| **fips)
        .for_each(|_| row("fips", "true", String::new()));
    shown
        .os_image_url
        .iter()
        .for_each(|url| row("base", url, String::new()));
    format!(
        "{}\n\n{}",
        shown.name,
        output::table(&["KIND", "NAME", "DETAIL"], rows)
    )
}
