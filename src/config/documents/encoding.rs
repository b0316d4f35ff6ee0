//! Decodes a file's bytes into text, whichever editor or shell wrote them, before it is parsed.

use anyhow::{Context, Result, anyhow, ensure};

/// Reads UTF-8 or UTF-16, and drops byte-order marks and carriage returns.
pub fn decode(bytes: &[u8]) -> Result<String> {
    // UTF-16 shows in its mark, or in the zero byte of a first character that is ASCII.
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => utf8(bytes)?.to_owned(),
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");

    // Files joined with `cat` have a mark after each `---`.
    Ok(text.replace("\n\u{feff}", "\n"))
}

fn utf16(bytes: &[u8], to_unit: fn([u8; 2]) -> u16) -> Result<String> {
    const PROBLEM: &str = "it starts as UTF-16 but is not; save it as UTF-8";

    let (pairs, odd_byte) = bytes.as_chunks();
    ensure!(odd_byte.is_empty(), PROBLEM);

    let units = pairs.iter().copied().map(to_unit);
    let text: Result<String, _> = char::decode_utf16(units).collect();

    text.ok().context(PROBLEM)
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    std::str::from_utf8(bytes).map_err(|error| {
        let valid = &bytes[..error.valid_up_to()];
        let line = valid.split(|byte| *byte == b'\n').count();

        anyhow!("line {line} is not UTF-8; save the file as UTF-8")
    })
}
