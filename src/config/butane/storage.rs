//! Translates Butane's `storage` section.

use serde_json::{Value, json};

use super::dialect::Release;
use super::trees::Nodes;
use super::{Translator, entry_name};
use crate::config::fields::Fields;

impl Translator<'_> {
    /// Adds to `units` those that mount file systems.
    pub(super) fn storage(&mut self, section: &mut Fields<'_>, units: &mut Vec<Value>) -> Value {
        let files = section.list("files", |file| Some(self.file(file)));
        let directories = section.list("directories", |fields| Some(directory(fields)));
        let links = section.list("links", |fields| Some(link(fields)));

        let mut nodes = Nodes::new(files, directories, links);
        if self.dialect.allows(section, "trees", Release::FCOS_1_1) {
            section.list("trees", |tree| self.add_tree(tree, &mut nodes));
        }

        let mut storage = self.disks(section, units);
        nodes.put_into(&mut storage);
        storage
    }

    fn file(&mut self, fields: &mut Fields<'_>) -> Value {
        let mut file = node(fields);
        file["mode"] = json!(fields.number("mode"));
        file["contents"] = fields.object("contents", |contents| self.resource(contents));
        file["append"] = self.resources(fields, "append");

        file
    }
}

fn directory(fields: &mut Fields<'_>) -> Value {
    let mut directory = node(fields);
    directory["mode"] = json!(fields.number("mode"));

    directory
}

fn link(fields: &mut Fields<'_>) -> Value {
    let mut link = node(fields);
    link["target"] = json!(fields.text("target"));
    link["hard"] = json!(fields.flag("hard"));

    link
}

/// What files, directories and links share.
fn node(fields: &mut Fields<'_>) -> Value {
    json!({
        "path": entry_name(fields, "path"),
        "overwrite": fields.flag("overwrite"),
        "user": fields.object("user", owner),
        "group": fields.object("group", owner),
    })
}

pub fn owner(fields: &mut Fields<'_>) -> Value {
    json!({"id": fields.number("id"), "name": fields.text("name")})
}
