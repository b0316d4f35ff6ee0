//! `laminate plan -o markdown`: previews as a comment for a pull request.
//!
//! Whatever may hold a user's text stands in a code span or a code block. Escapes would not do,
//! since GitHub and its like also act on `@names`, `#numbers` and addresses.

use super::Preview;
use crate::api::disruption::Disruption;
use crate::api::{clip, count};
use crate::cli::output;

/// GitHub takes 65,536 characters in a comment. This leaves room for the lists.
const MAX_DIFF_BYTES: usize = 40_000;
const MAX_ITEMS: usize = 20;
const MAX_ITEM_BYTES: usize = 500;

pub fn report(previews: &[Preview], warnings: &[String]) -> String {
    let mut blocks = Vec::new();
    for preview in previews {
        blocks.extend(pool(preview, MAX_DIFF_BYTES / previews.len()));
    }
    blocks.extend(list("Warnings", warnings));

    blocks.join("\n\n") + "\n"
}

fn pool(preview: &Preview, room: usize) -> Vec<String> {
    let mut blocks = vec![format!(
        "### Pool {}: {}",
        span(&preview.pool),
        outcome(preview)
    )];

    let facts = preview.facts();
    if !facts.is_empty() {
        let item = |(label, text): (&str, String)| format!("- **{label}:** {}", span(&text));
        blocks.push(facts.into_iter().map(item).collect::<Vec<_>>().join("\n"));
    }

    if preview.changed {
        let changes = output::plain(&preview.changes.for_people());
        let changes = changes.trim_matches('\n');

        blocks.push(code_block(&clip(changes, room)));
        if changes.len() > room {
            blocks.push("The diff is cut short. Without `-o markdown` it is whole.".to_owned());
        }
    }

    blocks.extend(list("Notes", &preview.notes));
    blocks
}

fn outcome(preview: &Preview) -> &'static str {
    let is_conditional = !preview.unless.is_empty();

    match preview.disruption {
        Disruption::None if preview.changed => "no node is disturbed",
        Disruption::None => "no changes",
        Disruption::Live if is_conditional => "a live change, unless a node needs a reboot",
        Disruption::Live => "a live change",
        Disruption::Drain if is_conditional => "a drain, and no reboot unless a node needs one",
        Disruption::Drain => "a drain, and no reboot",
        Disruption::Reboot => "a drain and a reboot",
    }
}

fn list(title: &str, items: &[String]) -> Option<String> {
    if items.is_empty() {
        return None;
    }

    let mut text = format!("**{title}**\n");
    for item in items.iter().take(MAX_ITEMS) {
        text += &format!("\n- {}", span(item));
    }
    if items.len() > MAX_ITEMS {
        text += &format!("\n- and {}", count(items.len() - MAX_ITEMS, "other"));
    }

    Some(text)
}

/// A reader drops the space at each end, which keeps a backtick there apart from the fence.
fn span(text: &str) -> String {
    let text = clip(&output::plain(&output::one_line(text)), MAX_ITEM_BYTES);
    let fence = fence(&text, 1);

    if text.contains('`') || text.trim() != text || text.is_empty() {
        format!("{fence} {text} {fence}")
    } else {
        format!("{fence}{text}{fence}")
    }
}

fn code_block(text: &str) -> String {
    let fence = fence(text, 3);

    format!("{fence}diff\n{text}\n{fence}")
}

/// Longer than any run of backticks in `text`, so that nothing there can close it.
fn fence(text: &str, at_least: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max();

    "`".repeat(at_least.max(longest.unwrap_or(0) + 1))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use pulldown_cmark::{Event, Options, Parser};

    use super::*;
    use crate::cli::changes::Changes;
    use crate::config::tests::seeded;
    use crate::plan::diff::FileDiff;

    /// With `text` wherever a user's can stand.
    fn report_with(text: &str) -> String {
        let mut changes = Changes::default();
        changes.diff.files.push(FileDiff {
            path: text.to_owned(),
            change: "added",
            unit: Some(text.to_owned()),
            mode: None,
            owner: None,
            diff: Some(text.to_owned()),
            summary: None,
        });
        let preview = Preview {
            pool: text.to_owned(),
            changed: true,
            take_over: false,
            build: Some(text.to_owned()),
            image: None,
            disruption: Disruption::Live,
            reason: text.to_owned(),
            actions: vec![text.to_owned()],
            unless: vec![text.to_owned()],
            live_if_extended: true,
            nodes: Default::default(),
            node_groups: Default::default(),
            notes: vec![text.to_owned()],
            warnings: Vec::new(),
            changes,
        };

        report(&[preview], &[text.to_owned()])
    }

    /// All that a reader of Markdown makes of it, but the contents of code.
    fn outside_code(markdown: &str) -> Vec<String> {
        let mut events = Vec::new();
        let mut is_in_block = false;

        for event in Parser::new_ext(markdown, Options::all()) {
            match &event {
                Event::Start(pulldown_cmark::Tag::CodeBlock(_)) => is_in_block = true,
                Event::End(_) => is_in_block = false,
                Event::Code(_) => continue,
                _ if is_in_block => continue,
                _ => {}
            }
            events.push(format!("{event:?}"));
        }

        events
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn no_text_gets_out_of_its_code(
            text in "(`|```|~~~|\n|\r|\u{2028}| |\\\\|#|\\*|\\||\\{|\\}|@a|<b>|\\[a\\]\\(b\\)|a){0,12}",
        ) {
            prop_assert_eq!(outside_code(&report_with(&text)), outside_code(&report_with("a")));
        }
    }

    #[test]
    fn a_span_reads_back_as_its_text() {
        for text in ["a", "`a`", " a ", "``", "a\\"] {
            let markdown = span(text);

            assert!(Parser::new(&markdown).any(|event| event == Event::Code(text.into())));
        }
    }

    #[test]
    fn a_long_diff_is_cut_to_fit_in_a_comment() {
        let markdown = report_with(&"+a line\n".repeat(20_000));

        assert!(markdown.len() < 65_536);
        assert!(markdown.contains("…\n```\n\nThe diff is cut short."));
    }
}
