//! `data:` URLs, read as strictly as Ignition reads them. Lenient decoders lose content in silence.

use anyhow::{Result, anyhow, bail, ensure};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::RequireCanonical),
);

/// Errors give a character and its offset in the URL, and never more, since the contents may be secret.
pub fn decode(url: &str) -> Result<Vec<u8>> {
    let mut quoted = false;
    let comma = url.find(|c: char| {
        quoted ^= c == '"';
        c == ',' && !quoted
    });
    let (Some(comma), true) = (comma, url.starts_with("data:")) else {
        bail!(
            "a data URL needs a comma before its contents; write data:,TEXT or data:;base64,BASE64"
        );
    };
    let (header, start) = (&url["data:".len()..comma], comma + 1);
    let mut parts: Vec<&str> = header.split(';').map(str::trim).collect();
    let is_base64 = parts.len() > 1 && parts.pop_if(|last| *last == "base64").is_some();
    ensure!(
        (parts[0].is_empty() || parts[0].contains('/'))
            && parts[1..].iter().all(|part| part.contains('=')),
        "what stands before the data URL's comma is not a media type; write data:,TEXT or data:;base64,BASE64"
    );
    if is_base64 {
        base64(url, start)
    } else {
        text(url, start)
    }
}

fn base64(url: &str, start: usize) -> Result<Vec<u8>> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '+' | '/' | '=' | '\n' | '\r');
    if let Some((offset, bad)) = url[start..].char_indices().find(|(_, c)| !allowed(*c)) {
        let offset = start + offset;
        bail!(
            "{bad:?} at offset {offset} is not base64; encode the contents again with `base64 -w0`"
        );
    }
    let digits: Vec<u8> = url[start..]
        .bytes()
        .filter(|byte| !matches!(byte, b'\n' | b'\r'))
        .collect();
    BASE64.decode(digits).map_err(|_| {
        anyhow!(
            "the base64 is cut short or wrongly padded; encode the contents again with `base64 -w0`"
        )
    })
}

fn text(url: &str, start: usize) -> Result<Vec<u8>> {
    for (offset, c) in url.char_indices().skip_while(|(offset, _)| *offset < start) {
        if !c.is_ascii_graphic() || "<>#\"{}|\\^[]`".contains(c) {
            let escaped: String = c
                .to_string()
                .bytes()
                .map(|byte| format!("%{byte:02X}"))
                .collect();
            bail!(
                "{c:?} at offset {offset} may not stand in a data URL; write it as {escaped}, or use base64"
            );
        }
        let digits = url.as_bytes().get(offset + 1..offset + 3);
        if c == '%' && !digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit)) {
            bail!(
                "'%' at offset {offset} is not followed by two hex digits; write a percent sign as %25"
            );
        }
    }
    Ok(percent_encoding::percent_decode_str(&url[start..]).collect())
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
