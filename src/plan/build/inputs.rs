//! What makes two container builds the same build.
//!
//! The registry keeps each result under the hash of its inputs, so a release that changed the hash
//! would build every pool again. Only what a user controls belongs here. What laminate adds around
//! the steps, such as buildah's flags, may be corrected freely.

use serde_json::{Value, json};

use crate::api::build::{BuildConfig, Volume};
use crate::api::reference::ImageRef;
use crate::api::sha256_hex;
use crate::config::rendered::Rendered;

pub struct Inputs<'a> {
    pub below: &'a ImageRef,
    /// For the packages build this holds `install-packages.sh`, whose text therefore cannot change.
    pub dockerfile: Option<&'a str>,
    pub visible: &'a Rendered,
    pub config: Option<&'a BuildConfig>,
    /// Those of the installation's settings.
    pub volumes: &'a [Volume],
    /// A fingerprint of the files in the build's context, if it has one.
    pub context: Option<&'a str>,
}

impl Inputs<'_> {
    pub fn hash(&self) -> String {
        let visible = sha256_hex(&self.visible.to_bytes());
        let options = [self.option("buildArgs"), self.option("volumes")];
        let volumes: Vec<Value> = self.volumes.iter().map(Volume::to_json).collect();
        let mut all = vec![
            json!(self.below.digest()),
            json!(self.dockerfile),
            json!(visible),
            json!(options),
            json!(volumes),
        ];
        all.extend(self.context.map(Value::from));

        short_hash(&json!(all))
    }

    /// The ConfigMaps that the build mounts. A Secret holds a login, and a new login is no reason
    /// to reboot a pool.
    pub fn config_maps(&self) -> Vec<Volume> {
        if self.dockerfile.is_none() {
            return Vec::new();
        }

        let mut volumes = self.volumes.to_vec();
        volumes.extend(self.config.iter().flat_map(|config| config.spec.volumes()));
        volumes.retain(|volume| !volume.is_secret);

        volumes
    }

    /// [`Self::hash`], with a fingerprint of what the [`Self::config_maps`] hold.
    pub fn hash_with(&self, contents: Option<&str>) -> String {
        match contents {
            Some(contents) => short_hash(&json!([self.hash(), contents])),
            None => self.hash(),
        }
    }

    /// The items of a list in `dockerStrategy`, as they are stored.
    fn option(&self, field: &str) -> &[Value] {
        let list = self
            .config
            .and_then(|config| config.raw_strategy()[field].as_array());

        list.map(Vec::as_slice).unwrap_or_default()
    }
}

fn short_hash(value: &Value) -> String {
    format!("{:.32}", sha256_hex(value.to_string().as_bytes()))
}
