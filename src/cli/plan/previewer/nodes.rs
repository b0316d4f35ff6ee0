//! The part of a preview that is about nodes with content of their own.
//!
//! Each such node's image is made twice in memory, as it is and as it would be.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::api::describe;
use crate::build::append::Appender;
use crate::build::revision_images::RevisionImages;
use crate::cli::plan::preview::node_groups::NodesPreview;
use crate::cluster::sealing::ClusterKey;
use crate::image::Unfit;
use crate::plan::content::share::{Index, Share};
use crate::plan::diff::{self, Snapshot};
use crate::plan::disruption::Verdict;
use crate::plan::rollout::node::NodeView;

/// A verdict, or why a node's image cannot be made.
type Fate = Result<Verdict, String>;

pub struct NodeComparison<'a> {
    pub appender: &'a Appender,
    pub key: &'a ClusterKey,
    pub old: &'a RevisionImages,
    pub new: &'a RevisionImages,
    pub has_new_pool_image: bool,
}

impl NodeComparison<'_> {
    /// Leaves out the nodes that have no content of their own on either side.
    pub async fn preview(
        &self,
        nodes: &[&NodeView],
        judge: impl Fn(&Snapshot, &Snapshot) -> Verdict,
    ) -> Result<NodesPreview> {
        let indexes = [self.old, self.new].map(|side| Index::new(&side.content));
        let fingerprint = |bytes: &[u8]| self.key.fingerprint(bytes);

        let mut preview = NodesPreview::default();
        let mut fates: BTreeMap<[Share; 2], Fate> = BTreeMap::new();

        for node in nodes {
            let shares = indexes
                .each_ref()
                .map(|index| index.share(node, &fingerprint));
            let is_same = shares[0] == shares[1];

            let fate = match (&shares, fates.get(&shares)) {
                ([Ok(None), Ok(None)], _) => continue,
                ([_, Err(fault)], _) => Err(fault.clone()),
                (_, Some(known)) => known.clone(),
                _ if is_same && !self.has_new_pool_image => Ok(Verdict::nothing()),
                _ => {
                    let images = self.images(&indexes, node, &mut preview.warnings).await?;

                    if let Ok([old, new]) = &images
                        && preview.first.is_none()
                        && (!is_same || nodes.len() == 1)
                    {
                        preview.first = Some((node.name.clone(), diff::between(old, new)));
                    }
                    images.map(|[old, new]| judge(&old, &new))
                }
            };

            preview.groups.add(&node.name, fate.clone());
            fates.insert(shares, fate);
        }

        Ok(preview)
    }

    /// The inner error says what is wrong with the node's new content.
    async fn images(
        &self,
        indexes: &[Index<'_>; 2],
        node: &NodeView,
        warnings: &mut BTreeSet<String>,
    ) -> Result<Result<[Snapshot; 2], String>> {
        let images = self
            .old
            .before_and_after(self.new, self.appender, indexes, node, self.key);
        let [old, new] = match images.await {
            Err(error) if error.is::<Unfit>() => return Ok(Err(describe(&error))),
            made => made?,
        };
        warnings.extend(new.warnings);

        Ok(Ok([old.snapshot, new.snapshot]))
    }
}
