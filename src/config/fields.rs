//! Reads a JSON object field by field, for `decode` and `butane`.
//!
//! It knows where in the config the object is, so that each message can name the field and its
//! line. It also knows which fields were never asked for, so that none is ignored in silence.
//!
//! A field that is wrong is noted in the [`Findings`] and reads as absent. So the reading goes on,
//! and one run finds every error.

use std::fmt::Display;

use serde_json::{Map, Value};

use super::findings::{Findings, Place};
use super::input::Form;

const A_STRING: &str = "a string; put it in quotes";

/// Names are matched without regard to case, and null is absence, as in Ignition. Callers use
/// Ignition's names. In messages about Butane they appear as Butane spells them.
pub struct Fields<'a> {
    place: Place,
    /// `None` if the object is absent, which reads as an empty one.
    map: Option<&'a Map<String, Value>>,
    asked: Vec<&'static str>,
    /// These have their error, and need none for seeming absent.
    mistyped: Vec<&'static str>,
    /// The same, for the object itself.
    is_mistyped: bool,
    findings: &'a Findings,
}

impl<'a> Fields<'a> {
    pub fn new(place: Place, value: Option<&'a Value>, findings: &'a Findings) -> Self {
        let value = value.filter(|value| !value.is_null());
        let wrong = value.filter(|value| !value.is_object());
        if let Some(wrong) = wrong {
            findings.refuse(&place, mistyped(wrong, "a mapping"));
        }

        Self {
            place,
            map: value.and_then(Value::as_object),
            asked: Vec::new(),
            mistyped: Vec::new(),
            is_mistyped: wrong.is_some(),
            findings,
        }
    }

    /// Adds the object's own name to its place in messages.
    pub fn set_name(&mut self, name: &str) {
        self.place.set_name(name);
    }

    /// For `Title::at`.
    pub fn pointer(&self) -> String {
        self.place.pointer().to_owned()
    }

    /// How a message about the field starts.
    pub fn describe(&self, field: &str) -> String {
        self.findings.describe(&self.place_of(field))
    }

    pub fn refuse(&self, field: &str, problem: impl Display) {
        if !self.is_mistyped && !self.mistyped.contains(&field) {
            self.findings.refuse(&self.place_of(field), problem);
        }
    }

    pub fn refuse_whole(&self, problem: impl Display) {
        self.findings.refuse(&self.place, problem);
    }

    pub fn warn_of_whole(&self, problem: impl Display) {
        self.findings.warn(&self.place, problem);
    }

    /// With the line of an entry that was read earlier, from its [`Self::pointer`].
    pub fn refuse_entry(&self, section: &str, pointer: &str, problem: impl Display) {
        let place = self.place_of(section).with_pointer(pointer);

        self.findings.refuse(&place, problem);
    }

    /// Notes an error as that of the field.
    pub fn check<T>(&self, field: &str, result: anyhow::Result<T>) -> Option<T> {
        result.map_err(|error| self.refuse(field, error)).ok()
    }

    pub fn warn(&self, field: &str, problem: impl Display) {
        self.findings.warn(&self.place_of(field), problem);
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

    pub fn text(&mut self, field: &'static str) -> Option<&'a str> {
        let value = self.value(field)?;
        let text = self.as_text(value, || self.place_of(field));

        self.or_mistyped(field, text, value, A_STRING)
    }

    /// A string, where the empty one means the same as none.
    pub fn non_empty(&mut self, field: &'static str) -> Option<&'a str> {
        self.text(field).filter(|text| !text.is_empty())
    }

    pub fn required(&mut self, field: &'static str) -> Option<&'a str> {
        let text = self.non_empty(field);
        if text.is_none() {
            self.refuse(field, "it is missing; add it");
        }

        text
    }

    pub fn flag(&mut self, field: &'static str) -> Option<bool> {
        let value = self.value(field)?;
        let wanted = "true or false, without quotes";

        self.or_mistyped(field, value.as_bool(), value, wanted)
    }

    pub fn number(&mut self, field: &'static str) -> Option<u32> {
        let value = self.value(field)?;
        let wanted = "a whole number from 0 to 4294967294, without quotes";

        self.or_mistyped(field, as_whole_number(value), value, wanted)
    }

    /// A list of strings, without its nulls.
    pub fn texts(&mut self, field: &'static str) -> Vec<&'a str> {
        let mut texts = Vec::new();

        for (index, item) in self.items(field).iter().enumerate() {
            let place = || self.place_of(field).item(index);

            if let Some(text) = self.as_text(item, place) {
                texts.push(text);
            } else if !item.is_null() {
                self.findings.refuse(&place(), mistyped(item, A_STRING));
            }
        }

        texts
    }

    /// A mapping of strings to strings, such as labels.
    pub fn text_entries(&mut self) -> Vec<(&'a str, &'a str)> {
        let mut entries = Vec::new();

        for (key, value) in self.map.take().into_iter().flatten() {
            let place = || self.place.key(key);

            match self.as_text(value, place) {
                Some(text) => entries.push((key.as_str(), text)),
                None if value.is_null() => entries.push((key.as_str(), "")),
                None => self.findings.refuse(&place(), mistyped(value, A_STRING)),
            }
        }

        entries
    }

    /// Reads a nested object, which may be absent.
    pub fn object<T>(&mut self, field: &'static str, read: impl FnOnce(&mut Self) -> T) -> T {
        self.object_at(field, self.place_of(field), read)
    }

    /// The same, for one that its author wrote at another place.
    pub fn object_at<T>(
        &mut self,
        field: &'static str,
        place: Place,
        read: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let value = self.value(field);

        Self::new(place, value, self.findings).read(read)
    }

    /// Reads each object of a list, which may be absent. `read` gives `None` to leave one out.
    pub fn list<T>(
        &mut self,
        field: &'static str,
        mut read: impl FnMut(&mut Self) -> Option<T>,
    ) -> Vec<T> {
        let mut values = Vec::new();

        for (index, item) in self.items(field).iter().enumerate() {
            if self.findings.is_full() {
                break;
            }

            let object = Self::new(self.place_of(field).item(index), Some(item), self.findings);
            if !object.is_mistyped {
                values.extend(object.read(&mut read));
            }
        }

        values
    }

    /// Runs `read`, then warns of every field that it did not ask for.
    pub fn read<T>(mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let value = read(&mut self);
        self.warn_of_unread_fields();

        value
    }

    /// The field as it is, whatever its type.
    pub fn value(&mut self, field: &'static str) -> Option<&'a Value> {
        let is_first_time = !self.asked.contains(&field);
        if is_first_time {
            self.asked.push(field);
        }

        let map = self.map?;
        let (key, value) = map
            .get_key_value(field)
            .or_else(|| map.iter().find(|(key, _)| key.eq_ignore_ascii_case(field)))?;
        if key != field && is_first_time {
            let problem = format!("read as {field}; spell it so");
            self.findings.warn(&self.place.key(key), problem);
        }

        if value.is_null() { None } else { Some(value) }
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

            let problem = match asked {
                None => "unknown field, which has no effect; check its spelling and indentation"
                    .to_owned(),
                Some(asked) if asked != key && map.contains_key(*asked) => {
                    format!("ignored, since {asked} is given too; join the two")
                }
                Some(_) => continue,
            };
            self.findings.warn(&self.place.key(key), problem);
        }
    }

    fn is_butane(&self) -> bool {
        self.findings.title().form() == Form::Butane
    }

    fn place_of(&self, field: &str) -> Place {
        if self.is_butane() {
            self.place.key(&snake_case(field))
        } else {
            self.place.key(field)
        }
    }

    /// Where Butane wants a string, it takes a number or a boolean as it was typed.
    fn as_text(&self, value: &'a Value, place: impl FnOnce() -> Place) -> Option<&'a str> {
        match value {
            Value::Number(_) | Value::Bool(_) if self.is_butane() => {
                self.findings.title().spelling(place().pointer())
            }
            _ => value.as_str(),
        }
    }

    fn items(&mut self, field: &'static str) -> &'a [Value] {
        let Some(value) = self.value(field) else {
            return &[];
        };

        let items = self.or_mistyped(field, value.as_array(), value, "a list");
        items.map_or(&[], Vec::as_slice)
    }

    fn or_mistyped<T>(
        &mut self,
        field: &'static str,
        typed: Option<T>,
        found: &Value,
        wanted: &str,
    ) -> Option<T> {
        if typed.is_none() {
            self.refuse(field, mistyped(found, wanted));
            self.mistyped.push(field);
        }

        typed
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

pub fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(map) => map.values().all(is_blank),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

fn mistyped(found: &Value, wanted: &str) -> String {
    /// Enough for a quoted mode or boolean, and too little for a secret.
    const QUOTABLE: usize = 6;

    let found = match found {
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a mapping".to_owned(),
        Value::String(text) if text.len() > QUOTABLE => "a string".to_owned(),
        scalar => scalar.to_string(),
    };

    format!("it is {found}, and must be {wanted}")
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for character in name.chars() {
        if character.is_ascii_uppercase() {
            snake.push('_');
        }
        snake.push(character.to_ascii_lowercase());
    }

    snake
}
