//! How commands write: results to standard output, all else to standard error.
//!
//! Names, paths and messages come from users and nodes, and must not steer the terminal. So all
//! text for people is cleaned here, as it is written. Only the colours from [`paint`] get through,
//! and only to a terminal.

mod controls;
pub mod transfers;

use std::collections::BTreeSet;
use std::io::{ErrorKind, Write};
use std::sync::{LazyLock, Mutex};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;

pub use self::controls::steers_terminal;
use self::controls::{escape_json_controls, without_controls};
use crate::api::lock;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BUSY: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const STRONG: Style = Style::new().bold();

const COLUMN_GAP: usize = 3;

/// Stands on both sides of each escape sequence from [`paint`], until the text is written.
/// It is random, so that no user's text can contain it.
static STYLE_MARK: LazyLock<String> = LazyLock::new(|| format!("<{:032x}>", fastrand::u128(..)));

/// The `-o` flag of every command that reports.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct OutputArgs {
    /// Print for scripts instead of people
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

/// Standard output was closed, as by `| head`. The command ends quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct ReaderGone;

impl OutputArgs {
    /// Prints `value` in the chosen format, or else the text that `for_people` makes.
    pub fn report<T: Serialize>(
        self,
        value: &T,
        for_people: impl FnOnce() -> String,
    ) -> Result<()> {
        match self.output {
            Some(format) => print_encoded(&format.encode(value)?),
            None => print(&for_people()),
        }
    }
}

impl Format {
    pub fn encode<T: Serialize>(self, value: &T) -> Result<String> {
        match self {
            Self::Json => {
                let json = serde_json::to_string_pretty(value)?;
                Ok(escape_json_controls(&json) + "\n")
            }
            Self::Yaml => Ok(serde_saphyr::to_string(value)?),
        }
    }
}

/// Writes a result for people. The caller ends its lines.
pub fn print(text: &str) -> Result<()> {
    write_result(anstream::stdout().lock(), &for_terminal(text))
}

/// Writes JSON or YAML byte for byte. Their encoders have escaped the control characters.
pub fn print_encoded(document: &str) -> Result<()> {
    write_result(std::io::stdout().lock(), document)
}

pub fn progress(message: &str) {
    // With standard error gone there is nobody left to tell.
    let _ = anstream::stderr().write_all(message_text(message).as_bytes());
}

pub fn warning(line: &str) {
    progress(&labelled_warning(line));
}

/// For a warning that one command may come across several times.
pub fn warning_once(line: &str) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

    let is_new = lock(&GIVEN).insert(line.to_owned());
    if is_new {
        warning(line);
    }
}

pub fn error(message: &str) {
    progress(&format!("{} {message}", paint(BAD, "error:")));
}

/// One line in a style. The result is fit only for the functions of this module.
pub fn paint(style: Style, text: &str) -> String {
    let mark = STYLE_MARK.as_str();
    let line = one_line(text);

    format!("{mark}{style}{mark}{line}{mark}{style:#}{mark}")
}

/// A warning as a line of a report.
pub fn labelled_warning(line: &str) -> String {
    format!("{} {}", paint(BUSY, "warning:"), one_line(line))
}

/// Text for people as it would be written, without the styles from [`paint`].
pub fn plain(text: &str) -> String {
    let pieces = text.split(STYLE_MARK.as_str());

    pieces.step_by(2).map(without_controls).collect()
}

/// Joins the lines of a report, so that none of them becomes two.
pub fn lines(lines: &[String]) -> String {
    lines.iter().map(|line| one_line(line) + "\n").collect()
}

/// For a user's text within a line.
pub fn one_line(text: &str) -> String {
    text.replace('\n', " ")
}

/// Indents all lines but the first, so that none passes for a message of its own.
pub fn indent_later_lines(message: &str) -> String {
    message.trim_end_matches('\n').replace('\n', "\n  ")
}

/// Aligned columns without borders, as kubectl prints them. Cells may be painted.
pub fn table(header: &[&str], rows: Vec<Vec<String>>) -> String {
    let titles = header.iter().map(|title| paint(STRONG, title)).collect();
    let mut lines: Vec<Vec<String>> = vec![titles];
    for row in rows {
        let cells = row.iter().map(|cell| cell.replace(['\n', '\t'], " "));
        lines.push(cells.collect());
    }

    let mut widths = vec![0; header.len()];
    for cells in &lines {
        for (cell, width) in cells.iter().zip(&mut widths) {
            *width = shown_width(cell).max(*width);
        }
    }

    let mut text = String::new();
    for cells in &lines {
        let mut line = String::new();
        for (cell, width) in cells.iter().zip(&widths) {
            line.push_str(cell);
            line.push_str(&" ".repeat(width + COLUMN_GAP - shown_width(cell)));
        }

        text.push_str(line.trim_end());
        text.push('\n');
    }
    text
}

/// Cleans all but the styles from [`paint`], and takes the marks off those.
fn for_terminal(text: &str) -> String {
    let mut written = String::with_capacity(text.len());
    for (index, piece) in text.split(STYLE_MARK.as_str()).enumerate() {
        let is_between_marks = index % 2 == 1;
        if is_between_marks {
            written.push_str(piece);
        } else {
            written.push_str(&without_controls(piece));
        }
    }
    written
}

fn message_text(message: &str) -> String {
    for_terminal(&indent_later_lines(message)) + "\n"
}

fn shown_width(cell: &str) -> usize {
    let written = for_terminal(cell);
    let pieces = anstream::adapter::strip_str(&written);

    pieces.map(|piece| piece.chars().count()).sum()
}

fn write_result(mut stdout: impl Write, text: &str) -> Result<()> {
    let written = stdout.write_all(text.as_bytes());

    match written.and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        other => Ok(other?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uncoloured(text: &str) -> String {
        anstream::adapter::strip_str(&for_terminal(text)).to_string()
    }

    #[test]
    fn colour_does_not_upset_alignment() {
        let rows = vec![
            vec![paint(GOOD, "ok"), "1".into()],
            vec!["longer".into(), String::new()],
        ];

        let shown = uncoloured(&table(&["A", "B"], rows));

        assert_eq!(shown, "A        B\nok       1\nlonger\n");
    }

    #[test]
    fn no_control_character_reaches_the_terminal() {
        let cases = [
            ("a\x1b[2Jb", "a�[2Jb"),
            ("\x1b]0;title\x07", "�]0;title�"),
            ("a\u{9b}2Jb", "a�2Jb"),
            ("bad\rgood", "bad�good"),
            ("a\x08\x7f\0", "a���"),
            ("a\u{202e}b\u{2028}", "a�b�"),
            ("\x1b[8mhidden\x1b[0m", "hidden"),
            ("\x1b\x1b[0m[2J", "�[2J"),
            ("one\r\n\ttwo → ü\n", "one\n\ttwo → ü\n"),
        ];

        for (text, expected) in cases {
            assert_eq!(for_terminal(text), expected, "{text:?}");
        }
    }

    #[test]
    fn only_painted_text_has_colour() {
        let imitation = format!("{GOOD}ok{GOOD:#}");
        let text = format!("{} {imitation}", paint(BAD, "no\x1b[2J"));

        assert_eq!(for_terminal(&text), format!("{BAD}no�[2J{BAD:#} ok"));
    }

    #[test]
    fn a_cell_can_neither_add_a_row_nor_shift_a_column() {
        let rows = vec![
            vec!["a\nb\tc".into(), "1".into()],
            vec!["\x1b[2J".into(), paint(BAD, "2\n3")],
        ];

        let shown = uncoloured(&table(&["A", "B"], rows));

        assert_eq!(shown, "A       B\na b c   1\n�[2J    2 3\n");
    }

    #[test]
    fn a_line_of_a_report_stays_one() {
        assert_eq!(lines(&["a\nb".into(), "c".into()]), "a b\nc\n");
    }

    #[test]
    fn a_warning_is_one_line() {
        let written = message_text(&labelled_warning("a\nerror: b"));

        assert_eq!(written, format!("{BUSY}warning:{BUSY:#} a error: b\n"));
    }

    #[test]
    fn a_message_keeps_its_later_lines_indented() {
        let written = message_text("it failed:\nstep 1\x07\nstep 2\n");

        assert_eq!(written, "it failed:\n  step 1�\n  step 2\n");
    }

    #[test]
    fn json_and_yaml_keep_every_character_in_escaped_form() {
        let value = [
            "a\x1b[31m\r\x07",
            "a\u{9b}b",
            "a\x7fb",
            "one\n\x1b[2J\n",
            "one\n\u{9b}2J\n",
        ];

        let json = Format::Json.encode(&value).unwrap();
        let yaml = Format::Yaml.encode(&value).unwrap();

        assert_eq!(serde_json::from_str::<Vec<String>>(&json).unwrap(), value);
        assert_eq!(serde_saphyr::from_str::<Vec<String>>(&yaml).unwrap(), value);
        assert!(!json.contains(steers_terminal), "{json:?}");
        assert!(!yaml.contains(steers_terminal), "{yaml:?}");
    }
}
