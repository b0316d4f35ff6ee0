//! Makes text harmless to a terminal, by taking out or escaping its control characters.

/// Keeps newlines and tabs, and shows any other control character as `�`. Colours, which build
/// logs are full of, are dropped whole.
pub fn without_controls(text: &str) -> String {
    let mut cleaned = String::with_capacity(text.len());
    let mut rest = text;

    while let Some(character) = rest.chars().next() {
        if let Some(after) = skip_colour(rest) {
            rest = after;
            continue;
        }

        rest = &rest[character.len_utf8()..];
        match character {
            '\r' if rest.starts_with('\n') => {}
            _ if steers_terminal(character) => cleaned.push(char::REPLACEMENT_CHARACTER),
            _ => cleaned.push(character),
        }
    }
    cleaned
}

/// Control characters, and Unicode's own ways to break a line or to reverse its direction.
pub fn steers_terminal(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => character.is_control(),
    }
}

/// What follows the colour sequence that `text` starts with, if it starts with one.
fn skip_colour(text: &str) -> Option<&str> {
    let parameters = text.strip_prefix("\x1b[")?;
    let end = parameters.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');

    end.strip_prefix('m')
}

/// serde_json leaves DEL and the C1 controls as they are. They can stand only in strings, where
/// an escape means the same.
pub fn escape_json_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if ('\u{7f}'..='\u{9f}').contains(&character) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    escaped
}
