//! The errors of one run, so that people can mend them all before the next.

use std::fmt;

use crate::api::count;

/// Reading stops here, since each further error may cost a large file's decompression.
const MAX_ERRORS: usize = 100;

/// As an error it shows the first alone, which suits a pool's status. Commands print each.
#[derive(Debug, Default)]
pub struct Errors(Vec<String>);

impl Errors {
    pub fn add(&mut self, message: String) {
        if !self.is_full() {
            self.0.push(message);
        }
    }

    pub fn add_all(&mut self, others: Self) {
        for message in others.0 {
            self.add(message);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether there may be more than it holds.
    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_ERRORS
    }

    pub fn messages(&self) -> &[String] {
        &self.0
    }

    /// Fails if there is any.
    pub fn into_result(self) -> Result<(), Self> {
        if self.is_empty() { Ok(()) } else { Err(self) }
    }
}

impl From<String> for Errors {
    fn from(message: String) -> Self {
        Self(vec![message])
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0[..] {
            [] => Ok(()),
            [only] => formatter.write_str(only),
            [first, others @ ..] => {
                let more = count(others.len(), "more error");
                write!(formatter, "{first} (`laminate render` lists {more})")
            }
        }
    }
}

impl std::error::Error for Errors {}
