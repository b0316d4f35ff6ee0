//! A pool's `buildContext` → the Secrets and ConfigMaps whose files its Dockerfile can copy.
//!
//! The builder reads them at every pass, since their contents are among the build's inputs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use crate::api::build::Volume;
use crate::api::layered_pool::{ContextSource, LayeredPoolSpec};
use crate::api::sha256_hex;

/// The files of a context, by their path within it.
pub type Files = BTreeMap<String, File>;

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    /// The index of the Secret or ConfigMap that has it, and its key there.
    pub source: usize,
    pub key: String,
    pub bytes: Vec<u8>,
}

/// Each with a clean, relative path, which is empty for the top of the context.
pub fn sources(spec: &LayeredPoolSpec) -> Result<Vec<Volume>> {
    let mut sources = Vec::new();

    for (index, source) in spec.build_context.iter().enumerate() {
        sources.push(checked(source).with_context(|| format!("spec.buildContext[{index}]"))?);
    }
    Ok(sources)
}

/// `contents` has each source's entries, in the same order.
pub fn lay_out(sources: &[Volume], contents: Vec<BTreeMap<String, Vec<u8>>>) -> Result<Files> {
    let mut files = Files::new();

    for (source, (volume, entries)) in sources.iter().zip(contents).enumerate() {
        for (key, bytes) in entries {
            let path = match volume.path.as_str() {
                "" => key.clone(),
                directory => format!("{directory}/{key}"),
            };

            let earlier = files.insert(path.clone(), File { source, key, bytes });
            ensure!(
                earlier.is_none(),
                "two entries supply {path}; give one of them another path"
            );
        }
    }

    for path in files.keys() {
        let mut parents = path.match_indices('/').map(|(end, _)| &path[..end]);
        if let Some(parent) = parents.find(|parent| files.contains_key(*parent)) {
            bail!("{parent} would be both a file and a directory; choose another path");
        }
    }

    Ok(files)
}

/// The same for the same files, whichever objects they come from.
pub fn digest(files: &Files) -> String {
    let hashes: BTreeMap<&String, String> = files
        .iter()
        .map(|(path, file)| (path, sha256_hex(&file.bytes)))
        .collect();

    sha256_hex(json!(hashes).to_string().as_bytes())
}

fn checked(source: &ContextSource) -> Result<Volume> {
    let (is_secret, name) = match (&source.config_map, &source.secret) {
        (Some(name), None) => (false, name),
        (None, Some(name)) => (true, name),
        _ => bail!("give either configMap or secret"),
    };

    // The name goes into a URL.
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    ensure!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_allowed),
        "{name:?} is not a name; name an object in laminate's namespace"
    );

    let mut parts: Vec<&str> = source.path.split('/').collect();
    parts.retain(|part| !matches!(*part, "" | "."));
    ensure!(
        !parts.contains(&"..") && !source.path.contains(char::is_control),
        "path {:?} is not a directory within the context; write one such as files",
        source.path
    );

    Ok(Volume {
        is_secret,
        source: name.clone(),
        path: parts.join("/"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::api::describe;

    fn of(context: Value) -> Result<Vec<Volume>> {
        sources(&serde_json::from_value(json!({"buildContext": context})).unwrap())
    }

    /// Each entry is a ConfigMap with one key, at a path.
    fn files(entries: &[(&str, &str, &str)]) -> Result<Files> {
        let context = entries
            .iter()
            .map(|(path, ..)| json!({"configMap": "a", "path": path}));
        let contents = entries
            .iter()
            .map(|(_, key, text)| [(key.to_string(), text.as_bytes().to_vec())].into());

        lay_out(&of(context.collect())?, contents.collect())
    }

    #[test]
    fn a_path_may_be_spelt_in_any_way() {
        for path in ["files", "/files/", "./files", "files//"] {
            let files = files(&[(path, "a", "")]).unwrap();
            assert_eq!(Vec::from_iter(files.keys()), ["files/a"]);
        }

        assert!(files(&[("", "a", "")]).unwrap().contains_key("a"));
    }

    #[test]
    fn a_mistaken_entry_is_named() {
        for (entry, words) in [
            (json!({}), "either"),
            (json!({"configMap": "a", "secret": "a"}), "either"),
            (json!({"configMap": "other/a"}), "not a name"),
            (json!({"secret": "a", "path": "a/../.."}), "within"),
        ] {
            let message = describe(&of(json!([{"secret": "b"}, entry])).unwrap_err());
            assert!(message.starts_with("spec.buildContext[1]"), "{message}");
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn no_file_hides_another() {
        assert!(files(&[("x", "a", "1"), ("x/", "a", "2")]).is_err());
        assert!(files(&[("", "x", "1"), ("x/y", "a", "2")]).is_err());
    }

    #[test]
    fn the_digest_follows_paths_and_bytes_and_not_the_order() {
        let of = |entries: &[(&str, &str, &str)]| digest(&files(entries).unwrap());
        let first = of(&[("x", "a", "1"), ("x", "b", "2")]);

        assert_eq!(first, of(&[("x", "b", "2"), ("x", "a", "1")]));
        assert_ne!(first, of(&[("x", "a", "2"), ("x", "b", "1")]));
        assert_ne!(first, of(&[("y", "a", "1"), ("x", "b", "2")]));
    }
}
