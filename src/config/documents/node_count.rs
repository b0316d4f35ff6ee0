//! Counts the nodes of JSON without building them, so that too large a document can be refused
//! before it fills memory. The YAML parser has such a limit of its own.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

/// The mappings, lists, keys and scalars in all documents. `None` if the text is not JSON.
pub fn in_json(text: &str) -> Option<usize> {
    let mut total = 0;
    for document in serde_json::Deserializer::from_str(text).into_iter() {
        let NodeCount(nodes) = document.ok()?;
        total += nodes;
    }

    Some(total)
}

struct NodeCount(usize);

struct Counter;

impl<'de> Deserialize<'de> for NodeCount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Counter).map(Self)
    }
}

impl<'de> Visitor<'de> for Counter {
    type Value = usize;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any JSON value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<usize, A::Error> {
        let mut nodes = 1;
        while let Some((NodeCount(key), NodeCount(value))) = map.next_entry()? {
            nodes += key + value;
        }

        Ok(nodes)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<usize, A::Error> {
        let mut nodes = 1;
        while let Some(NodeCount(item)) = list.next_element()? {
            nodes += item;
        }

        Ok(nodes)
    }

    fn visit_unit<E>(self) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_bool<E>(self, _: bool) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_i64<E>(self, _: i64) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_u64<E>(self, _: u64) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_f64<E>(self, _: f64) -> Result<usize, E> {
        Ok(1)
    }

    fn visit_str<E>(self, _: &str) -> Result<usize, E> {
        Ok(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_every_kind_of_node_in_every_document() {
        assert_eq!(
            in_json(r#"{"a": [null, true, -1, 1, 0.5, "b\n"]} {}"#),
            Some(10)
        );
        assert_eq!(in_json("{a: 1}"), None);
    }
}
