//! Reads a JSON object field by field, knowing where it is and which fields were never asked for.

use std::cell::RefCell;

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};

pub type Warnings = RefCell<Vec<String>>;

/// Names are matched without regard to case, and null is absence, as in Ignition.
pub struct Fields<'a> {
    place: String,
    map: Option<&'a Map<String, Value>>,
    asked: Vec<&'static str>,
    warnings: &'a Warnings,
}

impl<'a> Fields<'a> {
    pub fn new(place: String, value: Option<&'a Value>, warnings: &'a Warnings) -> Result<Self> {
        let map = match value {
            None | Some(Value::Null) => None,
            Some(Value::Object(map)) => Some(map),
            Some(other) => return Err(mistyped(&place, other, "a mapping")),
        };
        Ok(Self {
            place,
            map,
            asked: Vec::new(),
            warnings,
        })
    }

    /// Adds the object's own name to its place in messages.
    pub fn call(&mut self, name: &str) {
        self.place = format!("{} ({name})", self.place);
    }

    pub fn place_of(&self, field: &str) -> String {
        if self.place.ends_with(')') {
            format!("{}: {field}", self.place)
        } else {
            format!("{}.{field}", self.place)
        }
    }

    pub fn error(&self, field: &str, problem: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}: {problem:#}", self.place_of(field))
    }

    pub fn warn(&self, field: &str, problem: impl std::fmt::Display) {
        self.warnings
            .borrow_mut()
            .push(format!("{}: {problem}", self.place_of(field)));
    }

    pub fn is_blank(&self) -> bool {
        self.map.is_none_or(|map| map.values().all(is_blank))
    }

    pub fn raw(&mut self, field: &'static str) -> Option<&'a Value> {
        self.asked.push(field);
        let map = self.map?;
        let value = map.get(field).or_else(|| {
            let (spelt, value) = map
                .iter()
                .find(|(key, _)| key.eq_ignore_ascii_case(field))?;
            self.warn(spelt, format!("read as {field}; spell it so"));
            Some(value)
        });
        value.filter(|value| !value.is_null())
    }

    /// Whether the field says anything at all.
    pub fn has(&mut self, field: &'static str) -> bool {
        self.raw(field).is_some_and(|value| !is_blank(value))
    }

    pub fn text(&mut self, field: &'static str) -> Result<Option<&'a str>> {
        self.typed(field, "a string; put it in quotes", Value::as_str)
    }

    /// A string, where the empty one means the same as none.
    pub fn filled(&mut self, field: &'static str) -> Result<Option<&'a str>> {
        Ok(self.text(field)?.filter(|text| !text.is_empty()))
    }

    pub fn required(&mut self, field: &'static str) -> Result<&'a str> {
        self.filled(field)?
            .ok_or_else(|| self.error(field, "it is missing; add it"))
    }

    pub fn flag(&mut self, field: &'static str) -> Result<Option<bool>> {
        self.typed(field, "true or false, without quotes", Value::as_bool)
    }

    pub fn number(&mut self, field: &'static str) -> Result<Option<u32>> {
        self.typed(
            field,
            "a whole number from 0 to 4294967294, without quotes",
            |value| {
                let whole = value.as_u64().or_else(|| {
                    value
                        .as_f64()
                        .filter(|n| n.fract() == 0.0)?
                        .to_string()
                        .parse()
                        .ok()
                });
                u32::try_from(whole?)
                    .ok()
                    .filter(|number| *number != u32::MAX)
            },
        )
    }

    pub fn texts(&mut self, field: &'static str) -> Result<Vec<&'a str>> {
        let items = self
            .items(field)?
            .iter()
            .enumerate()
            .filter(|(_, item)| !item.is_null());
        let place = |index: usize| format!("{}[{index}]", self.place_of(field));
        items
            .map(|(index, item)| {
                item.as_str()
                    .ok_or_else(|| mistyped(&place(index), item, "a string; put it in quotes"))
            })
            .collect()
    }

    /// Reads a nested object, which may be absent.
    pub fn object<T>(
        &mut self,
        field: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        Self::new(self.place_of(field), self.raw(field), self.warnings)?.read(read)
    }

    pub fn list<T>(
        &mut self,
        field: &'static str,
        mut read: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let items = self.items(field)?.iter().enumerate();
        let place = self.place_of(field);
        items
            .map(|(index, item)| {
                Self::new(format!("{place}[{index}]"), Some(item), self.warnings)?.read(&mut read)
            })
            .collect()
    }

    /// Runs `read`, then warns of every field that it did not ask for.
    pub fn read<T>(mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = read(&mut self)?;
        for key in self.map.into_iter().flat_map(Map::keys) {
            match self
                .asked
                .iter()
                .find(|asked| asked.eq_ignore_ascii_case(key))
            {
                None => self.warn(
                    key,
                    "unknown field, which has no effect; check its spelling and indentation",
                ),
                Some(asked)
                    if asked != key && self.map.is_some_and(|map| map.contains_key(*asked)) =>
                {
                    self.warn(
                        key,
                        format!("ignored, since {asked} is given too; join the two"),
                    );
                }
                Some(_) => {}
            }
        }
        Ok(value)
    }

    fn items(&mut self, field: &'static str) -> Result<&'a [Value]> {
        Ok(self
            .typed(field, "a list", Value::as_array)?
            .map_or(&[], Vec::as_slice))
    }

    fn typed<T>(
        &mut self,
        field: &'static str,
        wanted: &str,
        as_type: fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = self.raw(field);
        value
            .map(|value| {
                as_type(value).ok_or_else(|| mistyped(&self.place_of(field), value, wanted))
            })
            .transpose()
    }
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(map) => map.values().all(is_blank),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

fn mistyped(place: &str, found: &Value, wanted: &str) -> anyhow::Error {
    /// Enough for a quoted mode or boolean, and too little for a secret.
    const QUOTABLE: usize = 6;
    let found = match found {
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a mapping".to_owned(),
        Value::String(text) if text.len() > QUOTABLE => "a string".to_owned(),
        scalar => scalar.to_string(),
    };
    anyhow!("{place}: it is {found}, and must be {wanted}")
}
