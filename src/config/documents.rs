//! A file's bytes → the objects in it, read as kubectl reads them.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_saphyr::options::DuplicateKeyPolicy;

use super::Input;

pub const MAX_BYTES: usize = 64 << 20;
const MAX_NODES: usize = 2_000_000;
const MAX_DOCUMENTS: usize = 50_000;

/// The objects in YAML or JSON, with `List`s opened.
pub fn parse(bytes: &[u8]) -> Result<Vec<Value>> {
    ensure!(
        bytes.len() <= MAX_BYTES,
        "it is larger than the limit of {} MiB; split it",
        MAX_BYTES >> 20
    );
    let text = decode_text(bytes)?;
    let as_json = text.trim_start().starts_with(['{', '[']).then(|| {
        serde_json::Deserializer::from_str(&text)
            .into_iter::<Value>()
            .collect::<Result<Vec<_>, _>>()
            .ok()
    });
    let documents = as_json.flatten().map_or_else(|| yaml(&text), Ok)?;
    let mut objects = Vec::new();
    for (index, document) in documents.into_iter().enumerate() {
        flatten(document, &mut objects).with_context(|| format!("document {}", index + 1))?;
    }
    Ok(objects)
}

/// A MachineConfig as an input. One without a name gets `fallback`.
pub fn input(mut object: Value, origin: &str, fallback: &str) -> Result<Input> {
    let name = match object.pointer("/metadata/name") {
        None | Some(Value::Null) => fallback,
        Some(Value::String(name)) => {
            if name.is_empty() {
                fallback
            } else {
                name
            }
        }
        Some(other) => bail!("metadata.name is {other}, not a string; put it in quotes"),
    }
    .to_owned();
    let labels = object
        .pointer("/metadata/labels")
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let labels = labels
        .map(|(key, value)| (key.clone(), text(value)))
        .collect();
    let known = ["apiVersion", "kind", "metadata", "spec", "status"];
    let fields = object
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.keys());
    let strays: Vec<String> = fields
        .filter(|key| !known.contains(&key.as_str()))
        .cloned()
        .collect();
    let spec = object["spec"].take();
    // Indentation that slipped puts the spec's fields at the top, and the config would mean less than it says.
    let is_misplaced = |key: &&String| {
        let of_spec = [
            "spec",
            "config",
            "kernelArguments",
            "extensions",
            "kernelType",
            "fips",
            "osImageURL",
        ];
        of_spec.iter().any(|field| field.eq_ignore_ascii_case(key))
            || (spec.is_null() && !key.starts_with('$'))
    };
    if let Some(stray) = strays.iter().find(is_misplaced) {
        bail!(
            "MachineConfig {name}: {stray} is not a top-level field; check its spelling, or indent it under spec"
        );
    }
    Ok(Input {
        name,
        origin: Some(origin.to_owned()),
        labels,
        spec,
        strays,
    })
}

pub fn kind(object: &Value) -> &str {
    object["kind"].as_str().unwrap_or_default()
}

fn flatten(mut document: Value, objects: &mut Vec<Value>) -> Result<()> {
    match document {
        Value::Null => {}
        Value::Array(items) => items
            .into_iter()
            .try_for_each(|item| flatten(item, objects))?,
        Value::Object(_) if kind(&document).ends_with("List") => {
            // The API server leaves the kind off the items of a typed list.
            let item_kind = kind(&document).trim_end_matches("List").to_owned();
            for mut item in document["items"]
                .as_array_mut()
                .map(std::mem::take)
                .unwrap_or_default()
            {
                if let Some(fields) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
                    fields
                        .entry("kind")
                        .or_insert_with(|| item_kind.clone().into());
                }
                flatten(item, objects)?;
            }
        }
        Value::Object(_) => objects.push(document),
        _ => bail!("it is a single value, not a Kubernetes object"),
    }
    Ok(())
}

fn yaml(text: &str) -> Result<Vec<Value>> {
    let mut options = serde_saphyr::Options::default();
    options.legacy_octal_numbers = true;
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    // A snippet could quote a secret.
    options.with_snippet = false;
    if let Some(budget) = &mut options.budget {
        (budget.max_nodes, budget.max_events, budget.max_documents) =
            (MAX_NODES, 2 * MAX_NODES, MAX_DOCUMENTS);
        (
            budget.max_total_scalar_bytes,
            budget.enforce_alias_anchor_ratio,
        ) = (2 * MAX_BYTES, false);
    }
    serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| anyhow!("not valid YAML: {error}"))
}

/// UTF-8 or UTF-16, without byte-order marks and carriage returns.
fn decode_text(bytes: &[u8]) -> Result<String> {
    let wide = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text =
            char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.ok()
            .filter(|_| rest.is_empty())
            .context("it starts as UTF-16 but is not; save it as UTF-8")
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => wide(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => wide(u16::from_be_bytes)?,
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(error) => {
                let line = bytes[..error.valid_up_to()]
                    .split(|byte| *byte == b'\n')
                    .count();
                bail!("line {line} is not UTF-8; save the file as UTF-8");
            }
        },
    };
    // Files joined with `cat` have a mark after each `---`.
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace("\n\u{feff}", "\n"))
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
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [marked.as_bytes(), &little, &big, &little[2..]] {
            assert_eq!(parse(bytes).unwrap(), expected);
        }
    }

    #[test]
    fn opens_lists_and_json_streams() {
        let text = r#"{"kind": "MachineConfigList", "items": [{}]} {"kind": "List", "items": [{"kind": "Pod"}]}"#;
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
    fn an_alias_bomb_is_refused() {
        let mut text = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n".to_owned();
        for level in 1..12 {
            text += &format!(
                "a{level}: &a{level} [{}]\n",
                vec![format!("*a{}", level - 1); 9].join(", ")
            );
        }
        assert!(parse(text.as_bytes()).is_err());
    }
}
