//! `data:` URLs, in which Ignition configs carry the contents of files.
//!
//! They are read as strictly as Ignition reads them, since lenient decoders lose content in
//! silence.

use anyhow::{Result, anyhow, bail, ensure};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::RequireCanonical),
);

const SCHEME: &str = "data:";
const BOTH_FORMS: &str = "write data:,TEXT or data:;base64,BASE64";
const ENCODE_AGAIN: &str = "encode the contents again with `base64 -w0`";

/// Errors give a character and its offset in the URL, and never more, since the contents may be
/// secret.
pub fn decode(url: &str) -> Result<Vec<u8>> {
    let comma = match first_unquoted_comma(url) {
        Some(comma) if url.starts_with(SCHEME) => comma,
        _ => bail!("a data URL needs a comma before its contents; {BOTH_FORMS}"),
    };

    let header = &url[SCHEME.len()..comma];
    let mut parts: Vec<&str> = header.split(';').map(str::trim).collect();
    let is_base64 = matches!(parts[..], [_, .., "base64"]);
    if is_base64 {
        parts.pop();
    }
    ensure!(
        is_media_type(parts[0], &parts[1..]),
        "what stands before the data URL's comma is not a media type; {BOTH_FORMS}"
    );

    let start = comma + 1;
    if is_base64 {
        decode_base64(url, start)
    } else {
        decode_percents(url, start)
    }
}

fn first_unquoted_comma(url: &str) -> Option<usize> {
    let mut is_quoted = false;

    for (offset, c) in url.char_indices() {
        match c {
            '"' => is_quoted = !is_quoted,
            ',' if !is_quoted => return Some(offset),
            _ => {}
        }
    }

    None
}

fn is_media_type(name: &str, parameters: &[&str]) -> bool {
    let is_valid_name = name.is_empty() || name.contains('/');

    is_valid_name && parameters.iter().all(|parameter| parameter.contains('='))
}

fn decode_base64(url: &str, start: usize) -> Result<Vec<u8>> {
    let mut digits = Vec::with_capacity(url.len() - start);

    for (index, c) in url[start..].char_indices() {
        match c {
            'A'..='Z' | 'a'..='z' | '0'..='9' | '+' | '/' | '=' => digits.push(c as u8),
            '\n' | '\r' => {}
            _ => bail!(
                "{c:?} at offset {} is not base64; {ENCODE_AGAIN}",
                start + index
            ),
        }
    }

    BASE64
        .decode(digits)
        .map_err(|_| anyhow!("the base64 is cut short or wrongly padded; {ENCODE_AGAIN}"))
}

fn decode_percents(url: &str, start: usize) -> Result<Vec<u8>> {
    let contents = &url[start..];

    for (index, c) in contents.char_indices() {
        let offset = start + index;

        if !c.is_ascii_graphic() || "<>#\"{}|\\^[]`".contains(c) {
            bail!(
                "{c:?} at offset {offset} may not stand in a data URL; \
                 write it as {}, or use base64",
                percent_encoded(c)
            );
        }
        if c == '%' && !starts_with_hex_pair(&url[offset + 1..]) {
            bail!(
                "'%' at offset {offset} is not followed by two hex digits; \
                 write a percent sign as %25"
            );
        }
    }

    Ok(percent_encoding::percent_decode_str(contents).collect())
}

fn starts_with_hex_pair(text: &str) -> bool {
    match text.as_bytes() {
        [high, low, ..] => high.is_ascii_hexdigit() && low.is_ascii_hexdigit(),
        _ => false,
    }
}

fn percent_encoded(c: char) -> String {
    c.to_string()
        .bytes()
        .map(|byte| format!("%{byte:02X}"))
        .collect()
}

pub fn encode(bytes: &[u8]) -> String {
    format!("data:;base64,{}", BASE64.encode(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_form() {
        for url in [
            "data:,a+b%0A",
            "data:text/plain,a%2Bb%0a",
            "data:;base64,YStiCg==",
            "data:text/plain;charset=utf-8;base64,YSti\nCg==\n",
            "data:text/plain;name=\"x,y\";base64,YStiCg==",
        ] {
            assert_eq!(decode(url).unwrap(), b"a+b\n", "{url}");
        }
        assert_eq!(decode("data:,").unwrap(), b"");
    }

    #[test]
    fn refuses_what_would_lose_content() {
        for (url, complaint) in [
            ("data:,a b", "' ' at offset 7"),
            ("data:,a#b", "write it as %23"),
            ("data:,é", "%C3%A9"),
            ("data:,a\n", "'\\n' at offset 7"),
            ("data:,100%", "'%' at offset 9"),
            ("data:;base64,YQ", "wrongly padded"),
            ("data:;base64,Y Q==", "' ' at offset 14"),
            ("data:;base64,-_-_", "'-' at offset 13"),
            ("data:base64,YQ==", "not a media type"),
            ("data:text/plain;base46,YQ==", "not a media type"),
            ("data:text", "needs a comma"),
        ] {
            let error = decode(url).unwrap_err().to_string();
            assert!(error.contains(complaint), "{url}: {error}");
        }
    }
}
