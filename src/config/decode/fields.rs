//! Reads a JSON object field by field, for the decoders of a MachineConfig's sections.
//!
//! It knows where in the config the object is, so that each message can name the field. It also
//! knows which fields were never asked for, so that none is ignored in silence.

use std::cell::RefCell;
use std::fmt::Display;

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};

const A_STRING: &str = "a string; put it in quotes";

/// Shared by all the objects of one config.
pub type Warnings = RefCell<Vec<String>>;

/// Names are matched without regard to case, and null is absence, as in Ignition.
pub struct Fields<'a> {
    /// Such as `spec.config.storage.files[0] (/etc/motd)`.
    place: String,
    /// `None` if the object is absent, which reads as an empty one.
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
    pub fn set_name(&mut self, name: &str) {
        self.place = format!("{} ({name})", self.place);
    }

    pub fn place_of(&self, field: &str) -> String {
        if self.place.ends_with(')') {
            format!("{}: {field}", self.place)
        } else {
            format!("{}.{field}", self.place)
        }
    }

    pub fn error(&self, field: &str, problem: impl Display) -> anyhow::Error {
        anyhow!("{}: {problem:#}", self.place_of(field))
    }

    /// The error for a name or path that is declared twice.
    pub fn duplicate(&self, field: &str, name: &str) -> anyhow::Error {
        self.error(
            field,
            format!("{name} is a duplicate: it is declared twice; keep one"),
        )
    }

    pub fn warn(&self, field: &str, problem: impl Display) {
        let warning = format!("{}: {problem}", self.place_of(field));
        self.warnings.borrow_mut().push(warning);
    }

    /// For fields that are valid, but that laminate does not apply.
    pub fn warn_if_given(&mut self, fields: &[&'static str], problem: &str) {
        for field in fields {
            if self.has(field) {
                self.warn(field, problem);
            }
        }
    }

    pub fn is_blank(&self) -> bool {
        self.map.is_none_or(|map| map.values().all(is_blank))
    }

    /// Whether the field says anything at all.
    pub fn has(&mut self, field: &'static str) -> bool {
        self.value(field).is_some_and(|value| !is_blank(value))
    }

    pub fn is_list(&mut self, field: &'static str) -> bool {
        self.value(field).is_some_and(Value::is_array)
    }

    pub fn text(&mut self, field: &'static str) -> Result<Option<&'a str>> {
        self.typed(field, A_STRING, Value::as_str)
    }

    /// A string, where the empty one means the same as none.
    pub fn non_empty(&mut self, field: &'static str) -> Result<Option<&'a str>> {
        Ok(self.text(field)?.filter(|text| !text.is_empty()))
    }

    pub fn required(&mut self, field: &'static str) -> Result<&'a str> {
        let text = self.non_empty(field)?;

        text.ok_or_else(|| self.error(field, "it is missing; add it"))
    }

    pub fn flag(&mut self, field: &'static str) -> Result<Option<bool>> {
        self.typed(field, "true or false, without quotes", Value::as_bool)
    }

    pub fn number(&mut self, field: &'static str) -> Result<Option<u32>> {
        let wanted = "a whole number from 0 to 4294967294, without quotes";

        self.typed(field, wanted, as_whole_number)
    }

    /// A list of strings, without its nulls.
    pub fn texts(&mut self, field: &'static str) -> Result<Vec<&'a str>> {
        let mut texts = Vec::new();

        for (index, item) in self.items(field)?.iter().enumerate() {
            match item {
                Value::Null => {}
                Value::String(text) => texts.push(text.as_str()),
                other => return Err(mistyped(&self.place_of_item(field, index), other, A_STRING)),
            }
        }

        Ok(texts)
    }

    /// Reads a nested object, which may be absent.
    pub fn object<T>(
        &mut self,
        field: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let value = self.value(field);
        let object = Self::new(self.place_of(field), value, self.warnings)?;

        object.read(read)
    }

    /// Reads each object of a list, which may be absent.
    pub fn list<T>(
        &mut self,
        field: &'static str,
        mut read: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut values = Vec::new();

        for (index, item) in self.items(field)?.iter().enumerate() {
            let object = Self::new(self.place_of_item(field, index), Some(item), self.warnings)?;
            values.push(object.read(&mut read)?);
        }

        Ok(values)
    }

    /// Runs `read`, then warns of every field that it did not ask for.
    pub fn read<T>(mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = read(&mut self)?;
        self.warn_of_unread_fields();

        Ok(value)
    }

    fn warn_of_unread_fields(&self) {
        let Some(map) = self.map else {
            return;
        };

        for key in map.keys() {
            let asked = self
                .asked
                .iter()
                .find(|asked| asked.eq_ignore_ascii_case(key));

            match asked {
                None => self.warn(
                    key,
                    "unknown field, which has no effect; check its spelling and indentation",
                ),
                Some(asked) if asked != key && map.contains_key(*asked) => {
                    self.warn(
                        key,
                        format!("ignored, since {asked} is given too; join the two"),
                    );
                }
                Some(_) => {}
            }
        }
    }

    fn place_of_item(&self, field: &str, index: usize) -> String {
        format!("{}[{index}]", self.place_of(field))
    }

    fn value(&mut self, field: &'static str) -> Option<&'a Value> {
        self.asked.push(field);

        let value = match self.map?.get(field) {
            Some(value) => value,
            None => self.value_in_another_case(field)?,
        };

        if value.is_null() { None } else { Some(value) }
    }

    fn value_in_another_case(&self, field: &str) -> Option<&'a Value> {
        let (key, value) = self
            .map?
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(field))?;
        self.warn(key, format!("read as {field}; spell it so"));

        Some(value)
    }

    fn items(&mut self, field: &'static str) -> Result<&'a [Value]> {
        let items = self.typed(field, "a list", Value::as_array)?;

        Ok(items.map_or(&[], Vec::as_slice))
    }

    fn typed<T>(
        &mut self,
        field: &'static str,
        wanted: &str,
        as_type: fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.value(field) else {
            return Ok(None);
        };

        match as_type(value) {
            Some(typed) => Ok(Some(typed)),
            None => Err(mistyped(&self.place_of(field), value, wanted)),
        }
    }
}

/// `420.0` counts as whole. `u32::MAX` is left out, since as an owner it means "no change".
fn as_whole_number(value: &Value) -> Option<u32> {
    // A float prints without a point exactly if it is whole.
    let number: u32 = value.as_f64()?.to_string().parse().ok()?;

    if number == u32::MAX {
        None
    } else {
        Some(number)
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
