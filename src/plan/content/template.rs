//! One template → one node's text.
//!
//! A template can read nothing but its node and its values. What those hold is text, and is never
//! evaluated.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, StringInput, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, State, UndefinedBehavior, Value};
use serde::Serialize;

/// Steps of the template's program. Unlike a clock, this ends it at the same place on any machine.
const FUEL: u64 = 50_000;
const TEXT_LIMIT: usize = 256 << 10;

#[derive(Serialize)]
pub struct Scope<'a> {
    pub node: NodeScope<'a>,
    pub values: &'a BTreeMap<String, String>,
}

#[derive(Serialize)]
pub struct NodeScope<'a> {
    pub name: &'a str,
    pub labels: BTreeMap<&'a str, &'a str>,
}

/// Takes no more than the limit.
#[derive(Default)]
struct Output {
    text: Vec<u8>,
    is_cut_off: bool,
}

pub fn render(template: &str, scope: &Scope<'_>) -> Result<Vec<u8>> {
    static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(environment);

    let explained = |error: minijinja::Error| explain(&error, template);
    let compiled = ENVIRONMENT.template_from_str(template).map_err(explained)?;

    let mut output = Output::default();
    let rendered = compiled.render_captured_to(Value::from(Serde(scope)), &mut output);
    let rendered = rendered.map(drop);
    ensure!(
        !output.is_cut_off,
        "it comes to more than {} KiB; put what is the same everywhere in `config`",
        TEXT_LIMIT >> 10
    );

    rendered.map_err(explained)?;
    Ok(output.text)
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));

    // Strictness alone lets an undefined name through as an item of a list.
    environment.set_formatter(|output, state, value| {
        check_items(value)?;
        minijinja::escape_formatter(output, state, value)
    });
    environment.add_filter("join", join);

    // Many programs ignore a last line that does not end.
    if let Ok(syntax) = SyntaxConfig::builder().keep_trailing_newline(true).build() {
        environment.set_syntax(syntax);
    }
    environment
}

fn join(
    state: &mut State,
    items: &Value,
    joiner: Option<StringInput<'_>>,
    attribute: Option<&str>,
    kwargs: Kwargs,
) -> Result<Value, minijinja::Error> {
    check_items(items)?;

    minijinja::filters::join(state, items, joiner, attribute, kwargs)
}

fn check_items(value: &Value) -> Result<(), minijinja::Error> {
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
        return Ok(());
    }

    // A longer list cannot come to less than the limit.
    match value
        .try_iter()?
        .take(TEXT_LIMIT)
        .any(|item| item.is_undefined())
    {
        true => Err(ErrorKind::UndefinedError.into()),
        false => Ok(()),
    }
}

/// It quotes no more of the template than the name, since the rest may be secret.
fn explain(error: &minijinja::Error, template: &str) -> anyhow::Error {
    let line = error.line().unwrap_or(1);

    match error.kind() {
        ErrorKind::UndefinedError => {
            let name = error
                .range()
                .and_then(|range| undefined_name(template, range));
            anyhow!(
                "line {line}: {} is undefined; give the node that value or label, or use `default`",
                name.unwrap_or("a name there")
            )
        }
        ErrorKind::OutOfFuel => anyhow!("it takes more than {FUEL} steps; shorten its loops"),
        kind => match error.detail() {
            Some(detail) => anyhow!("line {line}: {kind}: {detail}"),
            None => anyhow!("line {line}: {kind}"),
        },
    }
}

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.text.len() + bytes.len() > TEXT_LIMIT {
            self.is_cut_off = true;
            return Err(io::ErrorKind::FileTooLarge.into());
        }

        self.text.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `None` where the error points at a filter or a list, and not at the name that they were given.
fn undefined_name(template: &str, range: Range<usize>) -> Option<&str> {
    let is_filter = template.get(..range.start)?.trim_end().ends_with('|');
    let name = template.get(range)?;

    (!is_filter && !name.starts_with('[')).then_some(name)
}
