//! Translates a resource: the contents of a file, or a config to merge.
//!
//! Butane's `inline` and `local` become a `data:` URL.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::Translator;
use super::dialect::Release;
use crate::config::data_url;
use crate::config::fields::Fields;

/// Larger contents are compressed, since a Kubernetes object has little room.
const MAX_PLAIN_BYTES: usize = 4096;

impl Translator<'_> {
    pub(super) fn resources(&mut self, parent: &mut Fields<'_>, field: &'static str) -> Value {
        json!(parent.list(field, |item| Some(self.resource(item))))
    }

    pub(super) fn resource(&mut self, fields: &mut Fields<'_>) -> Value {
        let source = fields.text("source");
        let inline = fields.text("inline");
        let has_local = self.dialect.allows(fields, "local", Release::FCOS_1_1);
        let local = fields.text("local").filter(|_| has_local);

        let hash = fields.object("verification", |verification| verification.text("hash"));
        let mut resource = json!({
            "source": source,
            "compression": fields.non_empty("compression"),
            "verification": {"hash": hash},
        });
        if self
            .dialect
            .allows(fields, "http_headers", Release::FCOS_1_1)
        {
            resource["httpHeaders"] = json!(fields.list("http_headers", http_header));
        }

        match (source, inline, local) {
            (_, None, None) => {}
            (None, Some(text), None) => embed(&mut resource, text.as_bytes()),
            (None, None, Some(path)) => {
                if let Some(bytes) = fields.check("local", self.local.read(path)) {
                    embed(&mut resource, &bytes);
                }
            }
            _ => fields.refuse_whole("give only one of inline, local and source"),
        }

        resource
    }
}

/// Where the resource names a compression, the bytes already have it.
pub fn embed(resource: &mut Value, bytes: &[u8]) {
    let may_compress = resource["compression"].is_null() && bytes.len() > MAX_PLAIN_BYTES;

    if may_compress
        && let Ok(compressed) = gzip(bytes)
        && compressed.len() < bytes.len()
    {
        resource["compression"] = json!("gzip");
        resource["source"] = json!(data_url::encode(&compressed));
    } else {
        resource["source"] = json!(data_url::encode(bytes));
    }
}

fn gzip(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes)?;

    encoder.finish()
}

fn http_header(header: &mut Fields<'_>) -> Option<Value> {
    Some(json!({"name": header.required("name")?, "value": header.text("value")}))
}
