//! Where a value stands in a file, and how it was typed there.
//!
//! Parsed values keep neither. So the text is parsed again into an outline, the first time that
//! one of them is asked for. A file without faults never pays for that.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;
use serde_saphyr::options::DuplicateKeyPolicy;

/// Shows as `FILE:LINE`, or as `FILE` where the line is not known.
#[derive(Clone)]
pub struct Position {
    file: Arc<File>,
    /// A JSON pointer, which starts with the index of a document.
    pointer: String,
}

struct File {
    name: String,
    text: String,
    outline: OnceLock<Outline>,
}

struct Outline {
    /// That of its key, for a value in a mapping. The first is 1, and 0 is unknown.
    line: u64,
    shape: Shape,
}

enum Shape {
    Mapping(BTreeMap<String, Outline>),
    List(Vec<Outline>),
    /// A number or a boolean, with the bytes of the text that it takes up.
    Literal(std::ops::Range<usize>),
    Other,
}

impl Position {
    /// Of a file as a whole. Its children are its documents.
    pub fn of_file(name: &str, text: String) -> Self {
        let file = File {
            name: name.to_owned(),
            text,
            outline: OnceLock::new(),
        };

        Self {
            file: Arc::new(file),
            pointer: String::new(),
        }
    }

    pub fn file(&self) -> &str {
        &self.file.name
    }

    /// Of what a JSON pointer names beneath this.
    pub fn join(&self, pointer: &str) -> Self {
        Self {
            file: self.file.clone(),
            pointer: format!("{}{pointer}", self.pointer),
        }
    }

    /// The text of the number or boolean that a JSON pointer names beneath this.
    pub fn spelling(&self, pointer: &str) -> Option<&str> {
        let found = self.file.nearest(&format!("{}{pointer}", self.pointer));

        match &found.shape {
            Shape::Literal(bytes) => self.file.text.get(bytes.clone()),
            _ => None,
        }
    }
}

/// A JSON pointer to a key or an index of what `pointer` names.
pub fn pointer_to(pointer: &str, key: &str) -> String {
    format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"))
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.file.nearest(&self.pointer).line {
            0 => formatter.write_str(self.file()),
            line => write!(formatter, "{}:{line}", self.file()),
        }
    }
}

/// Without the text, which may be secret.
impl fmt::Debug for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}#{}", self.file(), self.pointer)
    }
}

impl PartialEq for Position {
    fn eq(&self, other: &Self) -> bool {
        self.file() == other.file() && self.pointer == other.pointer
    }
}

impl File {
    /// What the pointer names, or else the last thing on the way there that exists.
    fn nearest(&self, pointer: &str) -> &Outline {
        let mut outline = self.outline.get_or_init(|| Outline::of(&self.text));

        for step in pointer.split('/').skip(1) {
            match outline.child(&step.replace("~1", "/").replace("~0", "~")) {
                Some(child) => outline = child,
                None => break,
            }
        }

        outline
    }
}

impl Outline {
    /// Empty for JSON that is not also YAML, such as several documents with nothing between them.
    fn of(text: &str) -> Self {
        let options = super::yaml_options(DuplicateKeyPolicy::LastWins);
        let documents = serde_saphyr::from_str_multiple_with_options(text, options);

        Self {
            line: 0,
            shape: Shape::List(documents.unwrap_or_default()),
        }
    }

    /// A key may be in another case, as for Ignition.
    fn child(&self, step: &str) -> Option<&Self> {
        match &self.shape {
            Shape::List(items) => items.get(step.parse::<usize>().ok()?),
            Shape::Mapping(entries) => entries.get(step).or_else(|| {
                let (_, value) = entries
                    .iter()
                    .find(|(key, _)| key.eq_ignore_ascii_case(step))?;
                Some(value)
            }),
            Shape::Literal(_) | Shape::Other => None,
        }
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<Shape>::deserialize(deserializer)?;
        let mut shape = spanned.value;

        if let Shape::Literal(bytes) = &mut shape {
            let span = spanned.defined.span();
            let start = span.byte_offset().unwrap_or_default() as usize;
            *bytes = start..start + span.byte_len().unwrap_or_default() as usize;
        }

        Ok(Self {
            line: spanned.referenced.line(),
            shape,
        })
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShapeVisitor)
    }
}

struct ShapeVisitor;

impl<'de> Visitor<'de> for ShapeVisitor {
    type Value = Shape;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any YAML value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Shape, A::Error> {
        let mut entries = BTreeMap::new();
        while let Some((key, mut value)) = map.next_entry::<Spanned<String>, Outline>()? {
            value.line = key.referenced.line();
            entries.insert(key.value, value);
        }

        Ok(Shape::Mapping(entries))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Shape, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.push(item);
        }

        Ok(Shape::List(items))
    }

    fn visit_bool<E>(self, _: bool) -> Result<Shape, E> {
        Ok(Shape::Literal(0..0))
    }

    fn visit_i64<E>(self, _: i64) -> Result<Shape, E> {
        Ok(Shape::Literal(0..0))
    }

    fn visit_u64<E>(self, _: u64) -> Result<Shape, E> {
        Ok(Shape::Literal(0..0))
    }

    fn visit_f64<E>(self, _: f64) -> Result<Shape, E> {
        Ok(Shape::Literal(0..0))
    }

    fn visit_str<E>(self, _: &str) -> Result<Shape, E> {
        Ok(Shape::Other)
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::Other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(text: &str) -> Position {
        Position::of_file("a", text.to_owned())
    }

    #[test]
    fn a_value_has_the_line_of_its_key_or_of_the_nearest_thing_above_it() {
        let file = file("# nothing\n---\n---\nx: 1\n---\nA:\n  b/c:\n  - 1\n\n  - d: e\n");

        for (pointer, expected) in [
            ("", "a"),
            ("/0/x", "a:4"),
            ("/1/a", "a:6"),
            ("/1/A/b~1c", "a:7"),
            ("/1/A/b~1c/1/d", "a:10"),
            ("/1/A/b~1c/7/d", "a:7"),
        ] {
            assert_eq!(file.join(pointer).to_string(), expected, "{pointer}");
        }
    }

    #[test]
    fn json_has_lines_unless_it_is_a_stream() {
        let line = |text| file(text).join("/0/b").to_string();

        assert_eq!(line("{\n\t\"a\": 1,\n\t\"b\": 2\n}"), "a:3");
        assert_eq!(line("{\"b\": 1}\n{\"b\": 2}"), "a");
    }

    #[test]
    fn numbers_and_booleans_keep_their_spelling() {
        let file = file("é: &n 1.10 # x\nb: [On, 0x1F]\nc: *n\nd: &m {e: 010}\nf: {<<: *m}\ng: h");

        for (pointer, expected) in [
            ("/0/é", Some("1.10")),
            ("/0/b/0", Some("On")),
            ("/0/b/1", Some("0x1F")),
            ("/0/c", Some("1.10")),
            ("/0/f/e", Some("010")),
            ("/0/g", None),
        ] {
            assert_eq!(file.spelling(pointer), expected, "{pointer}");
        }
    }
}
