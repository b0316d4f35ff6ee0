//! What a comparison with no cluster says of the nodes that have content of their own.

use anyhow::{Context, Result};

use super::assumed_base::AssumedBase;
use super::side::Side;
use crate::api::describe;
use crate::cli::plan::preview::node_groups::NodesPreview;
use crate::plan::content::share::Index;
use crate::plan::diff::{self, Snapshot};
use crate::plan::disruption::Verdict;

/// A Node on one side alone is taken to be on both.
pub fn share_nodes(old: &mut Side, new: &mut Side) {
    new.own.add_nodes(old.own.nodes.values().cloned());
    old.own.add_nodes(new.own.nodes.values().cloned());
}

/// Makes the side's config that of one node.
pub fn narrow(side: &mut Side, pool: &str, name: &str, key: &[u8]) -> Result<()> {
    let index = Index::new(&side.own.content);
    let prepared = &mut side.prepared;

    let node = side.own.node(name)?;
    let merged = side.own.merged(&index, node, &prepared.rendered, key);

    if let Some(merged) = merged.with_context(|| name.to_owned())? {
        prepared.name = merged.rendered.name(pool);
        prepared.rendered = merged.rendered;
        prepared.secrets.extend(merged.secrets);
        prepared.warnings.extend(merged.warnings);
    }
    Ok(())
}

pub fn preview(
    old: &Side,
    new: &Side,
    key: &[u8],
    judge: impl Fn(&Snapshot, &Snapshot) -> Verdict,
) -> Result<NodesPreview> {
    let (old_index, new_index) = (Index::new(&old.own.content), Index::new(&new.own.content));
    let (old_pool, new_pool) = (&old.prepared.rendered, &new.prepared.rendered);
    let mut preview = NodesPreview::default();

    for (name, node) in &new.own.nodes {
        let after = match new.own.merged(&new_index, node, new_pool, key) {
            Ok(after) => after,
            Err(error) => {
                preview.groups.add(name, Err(describe(&error)));
                continue;
            }
        };

        // A node whose content was at fault never got it.
        let before = old
            .own
            .merged(&old_index, old.own.node(name)?, old_pool, key);
        let before = before.unwrap_or_default();
        if before.is_none() && after.is_none() {
            continue;
        }

        let before = before.as_ref().map_or(old_pool, |own| &own.rendered);
        let warnings = after.iter().flat_map(|own| &own.warnings);
        preview.warnings.extend(warnings.cloned());

        let explain = |error: anyhow::Error| match &after {
            Some(own) => describe(&own.blame(error)),
            None => describe(&error),
        };
        let after = after.as_ref().map_or(new_pool, |own| &own.rendered);

        let images = AssumedBase::beneath([before, after]);
        let images = images.map(|(_, images)| images).map_err(explain);
        if let Ok([from, to]) = &images
            && preview.first.is_none()
            && before != after
        {
            preview.first = Some((name.clone(), diff::between(from, to)));
        }
        preview
            .groups
            .add(name, images.map(|[from, to]| judge(&from, &to)));
    }

    Ok(preview)
}
