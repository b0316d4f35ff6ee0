//! Turns each of Butane's `storage.trees`, a local directory, into files, links and directories.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Translator;
use super::dialect::Release;
use super::resource::embed;
use super::storage::owner;
use crate::config::decode;
use crate::config::fields::{Fields, is_blank};
use crate::config::local::TreeEntry;
use crate::config::paths;

/// The fields with which a tree sets the owners and modes of its entries.
const ATTRIBUTES: [&str; 4] = ["user", "group", "file_mode", "dir_mode"];

/// A config's files, directories and links.
pub struct Nodes {
    /// By the name that the list has in `storage`.
    lists: BTreeMap<&'static str, Vec<Value>>,
    /// Each path's list, and its index there.
    by_path: BTreeMap<String, (&'static str, usize)>,
}

#[derive(Default)]
struct Attributes {
    user: Value,
    group: Value,
    file_mode: Option<u32>,
    dir_mode: Option<u32>,
}

impl Translator<'_> {
    pub(super) fn add_tree(&mut self, tree: &mut Fields<'_>, nodes: &mut Nodes) -> Option<()> {
        let destination = tree.non_empty("path").unwrap_or("/");
        let attributes = self.attributes(tree);
        let source = tree.required("local")?;

        if destination != "/" {
            tree.check("path", paths::clean(destination))?;
        }

        for (inner, entry) in tree.check("local", self.local.tree(source))? {
            let names = paths::names(destination).chain(paths::names(&inner));
            let path: String = names.flat_map(|name| ["/", name]).collect();

            tree.check("local", nodes.add(&path, entry, &attributes));
        }

        Some(())
    }

    fn attributes(&self, tree: &mut Fields<'_>) -> Attributes {
        let allowed = ATTRIBUTES.map(|field| self.dialect.allows(tree, field, Release::FCOS_1_7));
        if allowed.contains(&false) {
            return Attributes::default();
        }

        Attributes {
            user: tree.object("user", owner),
            group: tree.object("group", owner),
            file_mode: decode::mode(tree, "file_mode", decode::Version::V3_6),
            dir_mode: decode::mode(tree, "dir_mode", decode::Version::V3_6),
        }
    }
}

impl Attributes {
    /// Otherwise a tree's directories are only implied by what is in them.
    fn concern_directories(&self) -> bool {
        self.dir_mode.is_some() || !is_blank(&self.user) || !is_blank(&self.group)
    }
}

impl Nodes {
    pub fn new(files: Vec<Value>, directories: Vec<Value>, links: Vec<Value>) -> Self {
        let lists = [
            ("files", files),
            ("directories", directories),
            ("links", links),
        ];

        let mut by_path = BTreeMap::new();
        for (list, nodes) in &lists {
            for (index, node) in nodes.iter().enumerate() {
                let path = node["path"].as_str().unwrap_or_default();
                by_path.insert(path.to_owned(), (*list, index));
            }
        }

        Self {
            lists: lists.into(),
            by_path,
        }
    }

    pub fn put_into(self, storage: &mut Value) {
        for (list, nodes) in self.lists {
            storage[list] = Value::Array(nodes);
        }
    }

    fn add(&mut self, path: &str, entry: TreeEntry, attributes: &Attributes) -> Result<()> {
        match entry {
            TreeEntry::Directory if path.is_empty() || !attributes.concern_directories() => {}
            TreeEntry::Directory => {
                let is_new = !self.by_path.contains_key(path);
                ensure!(is_new, declared_twice(path));

                let directory = self.node("directories", path, attributes)?;
                directory["mode"] = json!(attributes.dir_mode.unwrap_or(0o755));
            }
            TreeEntry::File {
                bytes,
                is_executable,
            } => {
                let file = self.node("files", path, attributes)?;
                ensure!(is_blank(&file["contents"]["source"]), declared_twice(path));
                embed(&mut file["contents"], &bytes);

                if file["mode"].is_null() {
                    let by_source = if is_executable { 0o755 } else { 0o644 };
                    file["mode"] = json!(attributes.file_mode.unwrap_or(by_source));
                }
            }
            TreeEntry::Link(target) => {
                let link = self.node("links", path, attributes)?;
                ensure!(is_blank(&link["target"]), declared_twice(path));
                link["target"] = json!(target);
            }
        }

        Ok(())
    }

    /// The entry that the config declares at this path, to give it a mode or an owner, or else a
    /// new one.
    fn node(&mut self, list: &'static str, path: &str, with: &Attributes) -> Result<&mut Value> {
        let nodes = self.lists.entry(list).or_default();

        let (found_in, index) = *self.by_path.entry(path.to_owned()).or_insert_with(|| {
            nodes.push(json!({"path": path, "user": with.user, "group": with.group}));
            (list, nodes.len() - 1)
        });
        ensure!(found_in == list, declared_twice(path));

        Ok(&mut nodes[index])
    }
}

fn declared_twice(path: &str) -> String {
    format!("the tree has {path}, which is declared elsewhere in this config too; keep one")
}
