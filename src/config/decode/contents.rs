//! Decodes a file's `contents`, or an item of its `append`. Ignition calls both a resource.
//!
//! A `data:` URL is unpacked here. A remote one is only noted, for the caller to fetch.

use anyhow::{Result, bail};

use crate::config::budget::Budget;
use crate::config::data_url;
use crate::config::fields::Fields;
use crate::config::source::{Packing, Remote, Source};

pub fn source(fields: &mut Fields<'_>, budget: &mut Budget) -> Option<Source> {
    refuse_butane(fields);
    let packing = packing(fields);
    let headers = fields.list("httpHeaders", http_header);

    let Some(url) = fields.text("source") else {
        if packing != Packing::default() {
            fields.warn(
                "source",
                "it is missing, so compression and verification have no effect",
            );
        }
        return None;
    };

    if url.starts_with("http://") || url.starts_with("https://") {
        let remote = Remote {
            place: fields.describe("source"),
            url: url.to_owned(),
            headers,
            packing,
        };
        return Some(Source::Remote(Box::new(remote)));
    }

    // That has been reported, and nothing more may be decompressed.
    if budget.is_exceeded() {
        return None;
    }

    let packed = fields.check("source", inline(url))?;
    let bytes = fields.check("source", packing.unpack(packed.into(), budget))?;

    Some(Source::Inline(bytes))
}

fn refuse_butane(fields: &mut Fields<'_>) {
    for field in ["inline", "local"] {
        if fields.has(field) {
            fields.refuse(
                field,
                "this is Butane's field, and would leave the file empty; \
                 write the whole config as Butane, or give the contents as \
                 `source: data:;base64,…`",
            );
        }
    }
}

fn packing(fields: &mut Fields<'_>) -> Packing {
    let compression = fields.non_empty("compression");
    if let Some(other) = compression.filter(|name| *name != "gzip") {
        let problem = format!("{other:?} is unknown; use gzip, or none");
        fields.refuse("compression", problem);
    }

    let hash = fields.object("verification", |verification| {
        verification.non_empty("hash")
    });

    Packing {
        gzip: compression == Some("gzip"),
        hash: hash.map(str::to_owned),
    }
}

fn http_header(header: &mut Fields<'_>) -> Option<(String, String)> {
    let name = header.required("name")?;
    let value = header.text("value").unwrap_or_default();

    Some((name.to_owned(), value.to_owned()))
}

fn inline(url: &str) -> Result<Vec<u8>> {
    if url.is_empty() {
        return Ok(Vec::new());
    }

    match url.split_once(':') {
        Some(("data", _)) => data_url::decode(url),
        Some((scheme @ ("s3" | "gs" | "tftp" | "arn"), _)) => {
            bail!("{scheme} is not supported; use data, http or https")
        }
        _ => {
            bail!("it is not a data, http or https URL; write the contents as data:;base64,BASE64")
        }
    }
}
