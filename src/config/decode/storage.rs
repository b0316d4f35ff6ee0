//! Ignition's `storage` section.

use anyhow::{Result, bail};

use super::Version;
use super::fields::Fields;
use crate::config::source::{Budget, Packing, Remote, Source};
use crate::config::{data_url, paths};

#[derive(Clone, Debug)]
pub struct Node {
    pub path: String,
    pub kind: NodeKind,
    pub mode: Option<u32>,
    pub user: OwnerSpec,
    pub group: OwnerSpec,
}

#[derive(Clone, Debug)]
pub enum NodeKind {
    File {
        contents: Option<Source>,
        append: Vec<Source>,
        overwrite: Option<bool>,
    },
    Directory,
    Link {
        target: Option<String>,
        hard: Option<bool>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct OwnerSpec {
    pub id: Option<u32>,
    pub name: Option<String>,
}

impl Node {
    pub fn sources(&self) -> Vec<&Source> {
        match &self.kind {
            NodeKind::File {
                contents, append, ..
            } => contents.iter().chain(append).collect(),
            NodeKind::Directory | NodeKind::Link { .. } => Vec::new(),
        }
    }
}

pub(super) fn nodes(
    storage: &mut Fields<'_>,
    version: Version,
    title: &str,
    budget: &mut Budget,
) -> Result<Vec<Node>> {
    for section in ["disks", "raid", "filesystems", "luks"] {
        if storage.has(section) {
            storage.warn(
                section,
                "an image cannot carry this, so it is not applied; set it up when a machine is installed",
            );
        }
    }
    let mut nodes = storage.list("files", |fields| {
        node(fields, version, |fields| {
            file(fields, version, title, budget)
        })
    })?;
    nodes.extend(storage.list("directories", |fields| {
        node(fields, version, |_| Ok(NodeKind::Directory))
    })?);
    nodes.extend(storage.list("links", |fields| node(fields, version, link))?);
    Ok(if version.is_2() {
        in_turn(nodes)
    } else {
        nodes
    })
}

/// Spec 2.2 may name a path twice, and writes each entry in turn: a later one replaces, or appends.
fn in_turn(nodes: Vec<Node>) -> Vec<Node> {
    let mut by_path = std::collections::BTreeMap::<String, Node>::new();
    for node in nodes {
        match (by_path.get_mut(&node.path), &node.kind) {
            (
                Some(Node {
                    kind: NodeKind::File { append, .. },
                    mode,
                    user,
                    group,
                    ..
                }),
                NodeKind::File {
                    contents: None,
                    append: more,
                    ..
                },
            ) => {
                append.extend_from_slice(more);
                *mode = node.mode.or(*mode);
                for (owner, later) in [(user, node.user), (group, node.group)] {
                    if later.id.is_some() || later.name.is_some() {
                        *owner = later;
                    }
                }
            }
            _ => drop(by_path.insert(node.path.clone(), node)),
        }
    }
    by_path.into_values().collect()
}

fn node(
    fields: &mut Fields<'_>,
    version: Version,
    kind: impl FnOnce(&mut Fields<'_>) -> Result<NodeKind>,
) -> Result<Node> {
    let path =
        paths::clean(fields.required("path")?).map_err(|error| fields.error("path", error))?;
    paths::check_not_reserved(&path).map_err(|error| fields.error("path", error))?;
    fields.call(&path);
    if paths::is_volatile(&path) {
        fields.warn(
            "path",
            "nothing here will outlive a reboot, so nodes do not get it; use /etc or /var",
        );
    }
    if version.is_2() {
        match fields.filled("filesystem")? {
            Some("root") => {}
            None => {
                return Err(
                    fields.error("filesystem", "spec 2.2 requires it; add `filesystem: root`")
                );
            }
            Some(other) => {
                return Err(fields.error(
                    "filesystem",
                    format!("{other:?} is not in an image; use root"),
                ));
            }
        }
    }
    fields.flag("overwrite")?;
    let kind = kind(fields)?;
    let mode = if matches!(kind, NodeKind::Link { .. }) {
        None
    } else {
        mode(fields, version)?
    };
    Ok(Node {
        path,
        kind,
        mode,
        user: fields.object("user", owner)?,
        group: fields.object("group", owner)?,
    })
}

fn file(
    fields: &mut Fields<'_>,
    version: Version,
    title: &str,
    budget: &mut Budget,
) -> Result<NodeKind> {
    let contents = fields.object("contents", |contents| source(contents, title, budget))?;
    let overwrite = fields.flag("overwrite")?;
    if !version.is_2() {
        let append = fields
            .list("append", |item| source(item, title, budget))?
            .into_iter()
            .flatten()
            .collect();
        return Ok(NodeKind::File {
            contents,
            append,
            overwrite,
        });
    }
    let contents = Some(contents.unwrap_or(Source::Inline(bytes::Bytes::new())));
    Ok(match fields.flag("append")? {
        Some(true) => NodeKind::File {
            contents: None,
            append: contents.into_iter().collect(),
            overwrite: Some(false),
        },
        _ => NodeKind::File {
            contents,
            append: Vec::new(),
            overwrite,
        },
    })
}

fn link(fields: &mut Fields<'_>) -> Result<NodeKind> {
    let target = fields.filled("target")?;
    if let Some(target) =
        target.filter(|target| target.contains(char::is_control) || target.len() >= 4096)
    {
        let target = crate::api::clip(target, 200);
        return Err(fields.error(
            "target",
            format!("{target:?} holds a control character or exceeds 4095 bytes"),
        ));
    }
    Ok(NodeKind::Link {
        target: target.map(str::to_owned),
        hard: fields.flag("hard")?,
    })
}

fn source(fields: &mut Fields<'_>, title: &str, budget: &mut Budget) -> Result<Option<Source>> {
    for butane in ["inline", "local"] {
        if fields.has(butane) {
            let cure =
                "run the file through butane, or give the contents as `source: data:;base64,…`";
            return Err(fields.error(
                butane,
                format!("this is Butane's field, and would leave the file empty; {cure}"),
            ));
        }
    }
    let gzip = match fields.filled("compression")? {
        None => false,
        Some("gzip") => true,
        Some(other) => {
            return Err(fields.error(
                "compression",
                format!("{other:?} is unknown; use gzip, or none"),
            ));
        }
    };
    let hash = fields
        .object("verification", |verification| verification.filled("hash"))?
        .map(str::to_owned);
    let packing = Packing { gzip, hash };
    let headers = fields.list("httpHeaders", |header| {
        Ok((
            header.required("name")?.to_owned(),
            header.text("value")?.unwrap_or_default().to_owned(),
        ))
    })?;
    let Some(url) = fields.text("source")? else {
        if packing != Packing::default() {
            fields.warn(
                "source",
                "it is missing, so compression and verification have no effect",
            );
        }
        return Ok(None);
    };
    if url.starts_with("http://") || url.starts_with("https://") {
        let place = format!("{title}: {}", fields.place_of("source"));
        return Ok(Some(Source::Remote(Box::new(Remote {
            place,
            url: url.to_owned(),
            headers,
            packing,
        }))));
    }
    let bytes = inline(url).and_then(|packed| packing.unpack(packed.into(), budget));
    Ok(Some(Source::Inline(
        bytes.map_err(|error| fields.error("source", error))?,
    )))
}

fn inline(url: &str) -> Result<Vec<u8>> {
    match url.split_once(':') {
        _ if url.is_empty() => Ok(Vec::new()),
        Some(("data", _)) => data_url::decode(url),
        Some((scheme @ ("s3" | "gs" | "tftp" | "arn"), _)) => {
            bail!("{scheme} is not supported; use data, http or https")
        }
        _ => {
            bail!("it is not a data, http or https URL; write the contents as data:;base64,BASE64")
        }
    }
}

fn owner(fields: &mut Fields<'_>) -> Result<OwnerSpec> {
    Ok(OwnerSpec {
        id: fields.number("id")?,
        name: fields.filled("name")?.map(str::to_owned),
    })
}

/// The API server keeps only the number, so a forgotten leading zero must be told from the value.
fn mode(fields: &mut Fields<'_>, version: Version) -> Result<Option<u32>> {
    /// Legal as decimal numbers, but far likelier meant as octal.
    const SUSPECT: [u32; 5] = [400, 404, 440, 444, 500];
    let Some(mode) = fields.number("mode")? else {
        return Ok(None);
    };
    let as_octal = u32::from_str_radix(&mode.to_string(), 8)
        .ok()
        .filter(|octal| *octal <= 0o7777);
    let misread = as_octal.map(|octal| {
        format!("{mode} is read as a decimal number, which is {mode:04o} in octal; write 0{mode}, or {octal} in JSON")
    });
    let problem = match misread {
        Some(misread) if (512..=777).contains(&mode) || mode > 0o7777 => misread,
        _ if mode > 0o7777 => {
            format!("{mode} is above the limit of 07777; write a mode such as 0644")
        }
        _ if mode > 0o777 && version < Version(3, 4) => {
            let hint = misread
                .map(|misread| format!(" ({misread})"))
                .unwrap_or_default();
            format!(
                "0{mode:o} has a setuid, setgid or sticky bit, which needs ignition.version 3.4.0 or later{hint}"
            )
        }
        misread => {
            // Nobody means an owner who cannot read, or has fewer rights than the rest.
            let [owner, group, others] = [6, 3, 0].map(|shift| (mode >> shift) & 7);
            let is_odd = mode >= 1000
                && (owner & 4 == 0 || (group | others) & !owner != 0 || others & !group != 0);
            if let Some(misread) = misread.filter(|_| SUSPECT.contains(&mode) || is_odd) {
                fields.warn("mode", misread);
            }
            return Ok(Some(mode));
        }
    };
    Err(fields.error("mode", problem))
}
