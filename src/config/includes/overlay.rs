//! Ignition's rules for merging one config into another, on their JSON.
//!
//! `merge::overlay` has the same rules for decoded configs. These are for a result that must be a
//! config again, which `convert` can print.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

/// The lists of `storage` that share one set of paths.
const NODE_LISTS: [&str; 3] = ["files", "directories", "links"];
/// An entry of a list is known by the first of these that it has.
const KEY_FIELDS: [&str; 3] = ["name", "device", "path"];

/// The child wins in each field that it sets.
pub fn merge(parent: &mut Value, child: Value) {
    drop_nodes_of_another_kind(parent, &child);

    merge_values(parent, child);
}

fn drop_nodes_of_another_kind(parent: &mut Value, child: &Value) {
    for list in NODE_LISTS {
        let other_lists = NODE_LISTS.iter().filter(|other| **other != list);
        let replaced: BTreeSet<&str> = other_lists
            .filter_map(|other| child["storage"][other].as_array())
            .flatten()
            .filter_map(key)
            .collect();

        if let Some(Value::Array(nodes)) = parent.pointer_mut(&format!("/storage/{list}")) {
            nodes.retain(|node| key(node).is_none_or(|path| !replaced.contains(path)));
        }
    }
}

fn merge_values(parent: &mut Value, child: Value) {
    // A compression or a hash belongs to the source that it came with.
    let has_source = child["source"].is_string();

    match (parent, child) {
        (_, Value::Null) => {}
        (Value::Object(parent), Value::Object(child)) if !has_source => {
            for (name, value) in child {
                merge_values(parent.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(parent), Value::Array(child)) => merge_lists(parent, child),
        (parent, child) => *parent = child,
    }
}

/// Entries with the same key become one. Those without a key, such as appends, add up.
fn merge_lists(parent: &mut Vec<Value>, child: Vec<Value>) {
    let mut indices = BTreeMap::new();
    for (index, entry) in parent.iter().enumerate() {
        indices.extend(key(entry).map(|key| (key.to_owned(), index)));
    }

    for entry in child {
        match key(&entry).and_then(|key| indices.get(key)) {
            Some(&index) => merge_values(&mut parent[index], entry),
            None => parent.push(entry),
        }
    }
}

/// A string is its own key.
fn key(entry: &Value) -> Option<&str> {
    let of_fields = || KEY_FIELDS.iter().find_map(|field| entry[field].as_str());

    entry.as_str().or_else(of_fields)
}
