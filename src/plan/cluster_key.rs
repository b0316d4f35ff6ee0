//! The cluster key that the controller has, and the one in its Secret → what to do about them.
//!
//! Images name their secrets by this key, so another key gives each pool with secrets a revision.

use std::sync::Arc;

use crate::api::revision::PoolRevision;

#[derive(Debug, PartialEq)]
pub enum KeyStep<Key> {
    /// All is well, or the pools hold until a person restores the Secret.
    Nothing,
    /// The Secret was deleted.
    PutBack(Key),
    TakeUp(Key),
    Create,
    /// A person has replaced it, and all that was made with the old one must be forgotten.
    Restart,
}

pub fn next<Key: PartialEq>(
    known: Option<Key>,
    stored: Option<Key>,
    revisions: &[Arc<PoolRevision>],
) -> KeyStep<Key> {
    let has_secrets = |revision: &Arc<PoolRevision>| revision.spec.product.secrets.is_some();

    match (known, stored) {
        (Some(known), Some(stored)) if known == stored => KeyStep::Nothing,
        (Some(_), Some(_)) => KeyStep::Restart,
        (Some(known), None) => KeyStep::PutBack(known),
        (None, Some(stored)) => KeyStep::TakeUp(stored),
        (None, None) if revisions.iter().any(has_secrets) => KeyStep::Nothing,
        (None, None) => KeyStep::Create,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::simulation::Cluster;

    #[test]
    fn a_key_is_made_only_where_no_image_names_a_secret() {
        let mut revision = Cluster::running(1).revisions.remove(0);
        assert_eq!(
            next::<u8>(None, None, &[Arc::new(revision.clone())]),
            KeyStep::Create
        );

        revision.spec.product.secrets = Some("worker-secrets".into());
        assert_eq!(
            next::<u8>(None, None, &[Arc::new(revision)]),
            KeyStep::Nothing
        );
    }

    #[test]
    fn a_deleted_key_is_put_back_and_a_replaced_one_is_not_ignored() {
        assert_eq!(next(Some(1), Some(1), &[]), KeyStep::Nothing);
        assert_eq!(next(Some(1), None, &[]), KeyStep::PutBack(1));
        assert_eq!(next(None, Some(2), &[]), KeyStep::TakeUp(2));
        assert_eq!(next(Some(1), Some(2), &[]), KeyStep::Restart);
    }
}
