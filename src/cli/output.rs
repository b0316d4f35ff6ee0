//! How commands write: results to standard output, all else to standard error, colour only on a terminal.

use std::io::{ErrorKind, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BUSY: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const STRONG: Style = Style::new().bold();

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
            Some(format) => print(&format.encode(value)?),
            None => print(&for_people()),
        }
    }
}

impl Format {
    pub fn encode<T: Serialize>(self, value: &T) -> Result<String> {
        Ok(match self {
            Self::Json => serde_json::to_string_pretty(value)? + "\n",
            Self::Yaml => serde_saphyr::to_string(value)?,
        })
    }
}

/// Writes a result as it is; the caller ends its lines.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        written => Ok(written?),
    }
}

pub fn progress(line: &str) {
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(anstream::stderr(), "{line}");
}

pub fn warning(line: &str) {
    progress(&format!("{} {line}", paint(BUSY, "warning:")));
}

pub fn error(line: &str) {
    progress(&format!("{} {line}", paint(BAD, "error:")));
}

pub fn paint(style: Style, text: &str) -> String {
    format!("{style}{text}{style:#}")
}

/// Aligned columns without borders, as kubectl prints them. Cells may be painted.
pub fn table(header: &[&str], rows: Vec<Vec<String>>) -> String {
    const GAP: usize = 3;
    let width = |cell: &str| {
        anstream::adapter::strip_str(cell)
            .map(|part| part.chars().count())
            .sum::<usize>()
    };
    let mut lines: Vec<Vec<String>> =
        vec![header.iter().map(|title| paint(STRONG, title)).collect()];
    lines.extend(rows);
    let widths: Vec<usize> = (0..header.len())
        .map(|column| {
            lines
                .iter()
                .filter_map(|line| line.get(column))
                .map(|cell| width(cell))
                .max()
                .unwrap_or(0)
        })
        .collect();
    let mut text = String::new();
    for cells in lines {
        let padded: String = cells
            .iter()
            .zip(&widths)
            .map(|(cell, full)| format!("{cell}{}", " ".repeat(full + GAP - width(cell))))
            .collect();
        text.push_str(padded.trim_end());
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colour_does_not_upset_alignment() {
        let rows = vec![
            vec![paint(GOOD, "ok"), "1".into()],
            vec!["longer".into(), String::new()],
        ];
        let plain = anstream::adapter::strip_str(&table(&["A", "B"], rows)).to_string();
        assert_eq!(plain, "A        B\nok       1\nlonger\n");
    }
}
