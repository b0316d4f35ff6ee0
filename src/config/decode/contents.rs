//! Decodes a file's `contents`, or an item of its `append`. Ignition calls both a resource.
//!
//! A `data:` URL is unpacked here. A remote one is only noted, for the caller to fetch.

use anyhow::{Result, bail};

use super::fields::Fields;
use crate::config::budget::Budget;
use crate::config::data_url;
use crate::config::source::{Packing, Remote, Source};

/// `title` names the config, for messages about a fetch.
pub fn source(fields: &mut Fields<'_>, title: &str, budget: &mut Budget) -> Result<Option<Source>> {
    refuse_butane(fields)?;
    let packing = packing(fields)?;
    let headers = fields.list("httpHeaders", http_header)?;

    let Some(url) = fields.text("source")? else {
        if packing != Packing::default() {
            fields.warn(
                "source",
                "it is missing, so compression and verification have no effect",
            );
        }
        return Ok(None);
    };

    if url.starts_with("http://") || url.starts_with("https://") {
        let remote = Remote {
            place: format!("{title}: {}", fields.place_of("source")),
            url: url.to_owned(),
            headers,
            packing,
        };
        return Ok(Some(Source::Remote(Box::new(remote))));
    }

    let at_source = |error| fields.error("source", error);
    let packed = inline(url).map_err(at_source)?;
    let bytes = packing.unpack(packed.into(), budget).map_err(at_source)?;

    Ok(Some(Source::Inline(bytes)))
}

fn refuse_butane(fields: &mut Fields<'_>) -> Result<()> {
    for field in ["inline", "local"] {
        if fields.has(field) {
            return Err(fields.error(
                field,
                "this is Butane's field, and would leave the file empty; \
                 run the file through butane, or give the contents as `source: data:;base64,…`",
            ));
        }
    }

    Ok(())
}

fn packing(fields: &mut Fields<'_>) -> Result<Packing> {
    let gzip = match fields.non_empty("compression")? {
        None => false,
        Some("gzip") => true,
        Some(other) => {
            let problem = format!("{other:?} is unknown; use gzip, or none");
            return Err(fields.error("compression", problem));
        }
    };
    let hash = fields.object("verification", |verification| {
        verification.non_empty("hash")
    })?;

    Ok(Packing {
        gzip,
        hash: hash.map(str::to_owned),
    })
}

fn http_header(header: &mut Fields<'_>) -> Result<(String, String)> {
    let name = header.required("name")?;
    let value = header.text("value")?.unwrap_or_default();

    Ok((name.to_owned(), value.to_owned()))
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
