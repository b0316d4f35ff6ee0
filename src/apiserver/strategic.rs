//! Strategic merge patches, which `oc edit` and `oc patch` send and a CRD does not take.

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

pub fn apply(target: &mut Value, patch: &Value, parent: &str) {
    let Some(changes) = patch.as_object() else {
        *target = patch.clone();
        return;
    };
    let mut fields = match target.take() {
        Value::Object(fields) if patch["$patch"] != "replace" => fields,
        _ => serde_json::Map::new(),
    };
    for (field, change) in changes.iter().filter(|(field, _)| !field.starts_with('$')) {
        match (change, merge_key(parent, field)) {
            (Value::Null, _) => drop(fields.remove(field)),
            (Value::Array(changes), Some(key)) => {
                let list = fields.entry(field).or_insert(Value::Null);
                *list = merge_list(
                    list.as_array().cloned().unwrap_or_default(),
                    changes,
                    key,
                    field,
                )
                .into();
            }
            _ => apply(fields.entry(field).or_insert(Value::Null), change, field),
        }
    }
    *target = Value::Object(fields);
}

fn merge_list(mut items: Vec<Value>, changes: &[Value], key: &str, field: &str) -> Vec<Value> {
    for change in changes {
        match (
            change["$patch"].as_str(),
            items.iter().position(|item| item[key] == change[key]),
        ) {
            (Some("replace"), _) if change[key].is_null() => {
                return changes
                    .iter()
                    .filter(|change| !change[key].is_null())
                    .cloned()
                    .collect();
            }
            (Some("delete"), _) => items.retain(|item| item[key] != change[key]),
            (_, Some(index)) => apply(&mut items[index], change, field),
            (_, None) => apply(items.push_mut(Value::Null), change, field),
        }
    }
    items
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn keyed_lists_merge_and_others_are_replaced() {
        let mut stream = json!({"spec": {"tags": [{"name": "a", "from": 1}, {"name": "b"}], "other": [1], "gone": 1}});
        let tags =
            json!([{"name": "a", "policy": 2}, {"name": "b", "$patch": "delete"}, {"name": "c"}]);
        super::apply(
            &mut stream,
            &json!({"spec": {"$setElementOrder/tags": [], "tags": tags, "other": [2], "gone": null}}),
            "",
        );
        assert_eq!(
            stream,
            json!({"spec": {"tags": [{"name": "a", "from": 1, "policy": 2}, {"name": "c"}], "other": [2]}})
        );
    }
}
