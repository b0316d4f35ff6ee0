//! The packages that change between two sets of files, as far as that can be told with no cluster.
//!
//! A registry is asked only under `--base`, which also stands for the base of a side that names none.

use anyhow::{Context, Result};

use super::Comparison;
use super::side::Side;
use crate::api::image_name::Name;
use crate::plan::packages::Update;

impl Comparison<'_> {
    /// For two sides whose images differ beneath the config layer.
    pub(super) async fn update_beneath(&self, old: &Side, new: &Side) -> Update {
        if old.base() == new.base() {
            return Update::unknown("they are known once the pool's builds have run");
        }
        let Some(default) = self.base else {
            return Update::unknown("the bases are read only with --base");
        };

        let [from, to] = [old, new].map(|side| side.base().unwrap_or(default));
        let compared = self.compare_bases(from, to).await;
        Update {
            is_of_bases: true,
            ..compared.unwrap_or_else(Update::failed)
        }
    }

    async fn compare_bases(&self, from: &str, to: &str) -> Result<Update> {
        let appender = self.images.offline_appender()?;
        let open = async |base: &str| {
            let name: Name = base.parse().with_context(|| format!("the base {base}"))?;
            let image = appender.registry.resolve(&name).await?;
            appender.platforms(&image).await
        };

        appender.compare(&open(from).await?, &open(to).await?).await
    }
}
