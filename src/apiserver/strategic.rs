//! Strategic merge patches, which `oc edit` and `oc patch` send and a CRD does not take, so that
//! `relay` must apply them itself. They differ from JSON merge patches in that some lists are
//! merged item by item, and in their directives: the fields that start with `$`.

use serde_json::Value;

/// The field by which the items of a list are matched, for the lists that OpenShift's types merge.
fn merge_key(parent: &str, field: &str) -> Option<&'static str> {
    match (parent, field) {
        ("spec", "tags") | (_, "volumes") => Some("name"),
        ("status", "tags") => Some("tag"),
        ("status", "conditions") => Some("type"),
        (_, "mounts") => Some("destinationPath"),
        ("metadata", "ownerReferences") => Some("uid"),
        _ => None,
    }
}

/// `parent` is the name of the field that holds `target`, or empty for a whole object.
pub fn apply(target: &mut Value, patch: &Value, parent: &str) {
    let Some(changes) = patch.as_object() else {
        *target = patch.clone();
        return;
    };

    let mut fields = match target.take() {
        Value::Object(fields) if patch["$patch"] != "replace" => fields,
        _ => serde_json::Map::new(),
    };

    for (field, change) in changes {
        if field.starts_with('$') {
            continue;
        }
        if change.is_null() {
            fields.remove(field);
            continue;
        }

        let value = fields.entry(field).or_insert(Value::Null);
        if let Some(changes) = change.as_array()
            && let Some(key) = merge_key(parent, field)
        {
            let items = value.as_array().cloned().unwrap_or_default();
            *value = Value::Array(merge_list(items, changes, key, field));
        } else {
            apply(value, change, field);
        }
    }

    *target = Value::Object(fields);
}

fn merge_list(mut items: Vec<Value>, changes: &[Value], key: &str, field: &str) -> Vec<Value> {
    let has_key = |change: &Value| !change[key].is_null();

    for change in changes {
        // With no key, the directive is about the whole list.
        if change["$patch"] == "replace" && !has_key(change) {
            let mut replacement = changes.to_vec();
            replacement.retain(has_key);
            return replacement;
        }
        if change["$patch"] == "delete" {
            items.retain(|item| item[key] != change[key]);
            continue;
        }

        let item = match items.iter().position(|item| item[key] == change[key]) {
            Some(index) => &mut items[index],
            None => items.push_mut(Value::Null),
        };
        apply(item, change, field);
    }
    items
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn keyed_lists_merge_and_others_are_replaced() {
        let mut stream = json!({
            "spec": {"tags": [{"name": "a", "from": 1}, {"name": "b"}], "other": [1], "gone": 1},
        });
        let tags =
            json!([{"name": "a", "policy": 2}, {"name": "b", "$patch": "delete"}, {"name": "c"}]);
        let patch = json!({
            "spec": {"$setElementOrder/tags": [], "tags": tags, "other": [2], "gone": null},
        });

        super::apply(&mut stream, &patch, "");

        let merged_tags = json!([{"name": "a", "from": 1, "policy": 2}, {"name": "c"}]);
        assert_eq!(stream, json!({"spec": {"tags": merged_tags, "other": [2]}}));
    }
}
