//! Reads the Kubernetes objects in a YAML or JSON file, as kubectl reads them.
//!
//! `files` then tells what each object is. Configs in a cluster skip both steps.

pub mod encoding;
mod node_count;
mod position;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Deserializer, Value};
use serde_saphyr::options::DuplicateKeyPolicy;

pub use self::position::{Position, pointer_to};

pub const MAX_BYTES: usize = 64 << 20;
/// Mappings, lists, keys and scalars, each of which takes far more room in memory than as text.
const MAX_NODES: usize = 2_000_000;
const MAX_DOCUMENTS: usize = 50_000;

/// What a file holds.
pub struct Documents {
    /// With `List`s opened.
    pub objects: Vec<(Position, Value)>,
    /// The line and name of the first key that a YAML mapping has twice. The later value is kept.
    pub repeated_key: Option<(u64, String)>,
}

/// The objects in YAML or JSON, with `List`s opened.
pub fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    let objects = read("", bytes)?.objects;

    Ok(objects.into_iter().map(|(_, object)| object).collect())
}

/// `file` is the name that positions show. Errors do not have it.
pub fn read(file: &str, bytes: &[u8]) -> Result<Documents> {
    ensure!(
        bytes.len() <= MAX_BYTES,
        "it is larger than the limit of {} MiB; split it",
        MAX_BYTES >> 20
    );

    let text = encoding::decode(bytes)?;
    let mut repeated_key = None;
    let documents = match json(&text)? {
        Some(documents) => documents,
        None => yaml(&text, &mut repeated_key)?,
    };

    let whole = Position::of_file(file, text);
    let mut objects = Vec::new();
    for (index, document) in documents.into_iter().enumerate() {
        add_objects(whole.join(&format!("/{index}")), document, &mut objects)
            .map_err(|error| anyhow!("document {}: {error}", index + 1))?;
    }

    Ok(Documents {
        objects,
        repeated_key,
    })
}

pub fn kind(object: &Value) -> &str {
    object["kind"].as_str().unwrap_or_default()
}

/// `None` if the text is not JSON. It may still be YAML, which can start with a bracket too.
fn json(text: &str) -> Result<Option<Vec<Value>>> {
    if !text.trim_start().starts_with(['{', '[']) {
        return Ok(None);
    }
    let Some(nodes) = node_count::in_json(text) else {
        return Ok(None);
    };

    ensure!(
        nodes <= MAX_NODES,
        "it holds {nodes} keys and values, and the limit is {MAX_NODES}; split it"
    );

    let documents: Result<Vec<Value>, _> = Deserializer::from_str(text).into_iter().collect();
    Ok(documents.ok())
}

fn yaml(text: &str, repeated_key: &mut Option<(u64, String)>) -> Result<Vec<Value>> {
    let parse = |policy| {
        serde_saphyr::from_str_multiple_with_options(text, yaml_options(policy)).map_err(Box::new)
    };

    let mut documents = parse(DuplicateKeyPolicy::Error);
    if let Err(error) = &documents
        && let serde_saphyr::Error::DuplicateMappingKey { key, location } = error.as_ref()
    {
        *repeated_key = Some((location.line(), key.clone().unwrap_or_default()));
        documents = parse(DuplicateKeyPolicy::LastWins);
    }

    documents.map_err(|error| anyhow!("not valid YAML: {error}"))
}

fn yaml_options(duplicate_keys: DuplicateKeyPolicy) -> serde_saphyr::Options {
    let mut options = serde_saphyr::Options::default();
    options.legacy_octal_numbers = true;
    options.duplicate_keys = duplicate_keys;
    // A snippet could quote a secret.
    options.with_snippet = false;

    if let Some(budget) = &mut options.budget {
        budget.max_nodes = MAX_NODES;
        budget.max_events = 2 * MAX_NODES;
        budget.max_documents = MAX_DOCUMENTS;
        budget.max_total_scalar_bytes = 2 * MAX_BYTES;
        budget.enforce_alias_anchor_ratio = false;
    }

    options
}

fn add_objects(
    position: Position,
    document: Value,
    objects: &mut Vec<(Position, Value)>,
) -> Result<()> {
    let (position, items) = match document {
        Value::Null => return Ok(()),
        Value::Array(items) => (position, items),
        Value::Object(_) if is_list(&document) => (position.join("/items"), list_items(document)),
        Value::Object(_) => {
            objects.push((position, document));
            return Ok(());
        }
        _ => bail!("it is a single value, not a Kubernetes object"),
    };

    for (index, item) in items.into_iter().enumerate() {
        add_objects(position.join(&format!("/{index}")), item, objects)?;
    }

    Ok(())
}

fn is_list(object: &Value) -> bool {
    kind(object).ends_with("List")
}

/// The API server leaves the kind off the items of a typed list, so this puts it back.
fn list_items(mut list: Value) -> Vec<Value> {
    let Value::Array(mut items) = list["items"].take() else {
        return Vec::new();
    };

    let item_kind = kind(&list).trim_end_matches("List");
    if !item_kind.is_empty() {
        for fields in items.iter_mut().filter_map(Value::as_object_mut) {
            fields.entry("kind").or_insert_with(|| item_kind.into());
        }
    }

    items
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_encoding_gives_the_same() {
        let clean =
            "kind: A\nmode: 0644\ntext: |\n  é\n  b\n---\n# nothing\n---\nkind: B\non: yes\n";
        let expected = parse(clean.as_bytes()).unwrap();
        assert_eq!(
            expected[0],
            json!({"kind": "A", "mode": 420, "text": "é\nb\n"})
        );
        assert_eq!(expected[1]["on"], true);

        let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let little_endian: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big_endian: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let unmarked = &little_endian[2..];

        for bytes in [marked.as_bytes(), &little_endian, &big_endian, unmarked] {
            assert_eq!(parse(bytes).unwrap(), expected);
        }
    }

    #[test]
    fn opens_lists_and_json_streams() {
        let text = r#"
            {"kind": "MachineConfigList", "items": [{}]}
            {"kind": "List", "items": [{"kind": "Pod"}]}
        "#;

        assert_eq!(
            parse(text.as_bytes()).unwrap(),
            [json!({"kind": "MachineConfig"}), json!({"kind": "Pod"})]
        );
    }

    #[test]
    fn the_last_of_two_keys_wins() {
        assert_eq!(parse(b"a: 1\na: 2").unwrap(), [json!({"a": 2})]);
    }

    #[test]
    fn json_has_a_limit_on_nodes() {
        // The mapping, its key and the list are nodes too.
        let with_nodes = |nodes: usize| format!(r#"{{"a": [{}0]}}"#, "0,".repeat(nodes - 4));

        assert!(parse(with_nodes(MAX_NODES).as_bytes()).is_ok());

        let error = parse(with_nodes(MAX_NODES + 1).as_bytes()).err().unwrap();
        assert_eq!(
            error.to_string(),
            "it holds 2000001 keys and values, and the limit is 2000000; split it"
        );
    }

    #[test]
    fn yaml_may_start_like_json() {
        assert_eq!(parse(b"{kind: A}").unwrap(), [json!({"kind": "A"})]);
    }

    #[test]
    fn an_alias_bomb_is_refused() {
        let mut text = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n".to_owned();
        for level in 1..12 {
            let aliases = vec![format!("*a{}", level - 1); 9].join(", ");
            text += &format!("a{level}: &a{level} [{aliases}]\n");
        }

        assert!(parse(text.as_bytes()).is_err());
    }
}
