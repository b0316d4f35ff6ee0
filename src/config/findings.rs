//! Collects the errors and warnings of one config, each with the place that it is about.

use std::cell::RefCell;
use std::fmt::Display;

use super::documents::pointer_to;
use super::errors::Errors;
use super::input::Title;

/// What is wrong with one config.
pub struct Findings {
    title: Title,
    errors: RefCell<Errors>,
    warnings: RefCell<Vec<String>>,
}

/// Where a value is in a config, as its author wrote that.
#[derive(Clone, Default)]
pub struct Place {
    /// Such as `spec.config.storage.files[0] (/etc/motd)`.
    text: String,
    pointer: String,
}

impl Findings {
    pub fn new(title: Title) -> Self {
        Self {
            title,
            errors: RefCell::default(),
            warnings: RefCell::default(),
        }
    }

    pub fn refuse(&self, place: &Place, problem: impl Display) {
        let message = format!("{}: {problem:#}", self.describe(place));
        self.errors.borrow_mut().add(message);
    }

    pub fn warn(&self, place: &Place, problem: impl Display) {
        let message = format!("{}: {problem:#}", self.describe(place));
        self.warnings.borrow_mut().push(message);
    }

    /// The errors and the warnings.
    pub fn finish(self) -> (Errors, Vec<String>) {
        (self.errors.into_inner(), self.warnings.into_inner())
    }

    pub fn title(&self) -> &Title {
        &self.title
    }

    pub fn describe(&self, place: &Place) -> String {
        format!("{}: {}", self.title.at(&place.pointer), place.text)
    }

    pub fn is_full(&self) -> bool {
        self.errors.borrow().is_full()
    }
}

impl Place {
    pub fn top_level(key: &str) -> Self {
        Self::default().key(key)
    }

    pub fn key(&self, key: &str) -> Self {
        let separator = match self.text.chars().last() {
            None => "",
            Some(')') => ": ",
            Some(_) => ".",
        };

        Self {
            text: format!("{}{separator}{key}", self.text),
            pointer: pointer_to(&self.pointer, key),
        }
    }

    /// Adds a name by which people know the value.
    pub fn set_name(&mut self, name: &str) {
        self.text = format!("{} ({name})", self.text);
    }

    pub fn pointer(&self) -> &str {
        &self.pointer
    }

    /// The same words, with the line of another value.
    pub fn with_pointer(self, pointer: &str) -> Self {
        Self {
            pointer: pointer.to_owned(),
            ..self
        }
    }

    pub fn item(&self, index: usize) -> Self {
        Self {
            text: format!("{}[{index}]", self.text),
            pointer: format!("{}/{index}", self.pointer),
        }
    }
}
