//! When drift is repaired, and when it is only reported.

use std::time::Duration;

use super::on_image_1;
use crate::api::layered_pool::Drift;
use crate::plan::daemon::drift::{self, DriftFacts, DriftStep};

#[test]
fn drift_is_repaired_when_asked_or_set_to_and_never_in_a_tight_loop() {
    let journal = on_image_1(None);
    let step = |setting, requested, since: Option<u64>| {
        drift::next(DriftFacts {
            journal: &journal,
            setting,
            differing: vec!["/etc/a".into()],
            mismatch: None,
            requested,
            is_forced: false,
            since_last_repair: since.map(Duration::from_secs),
        })
    };
    let report = |again_in: Option<u64>| DriftStep::Report {
        drifted: vec!["/etc/a".into()],
        again_in: again_in.map(Duration::from_secs),
    };

    assert_eq!(step(Drift::Report, None, None), report(None));
    assert_eq!(
        step(Drift::Report, Some("1"), None),
        DriftStep::Repair { is_asked: true }
    );
    assert_eq!(
        step(Drift::Repair, None, None),
        DriftStep::Repair { is_asked: false }
    );
    assert_eq!(step(Drift::Repair, None, Some(1)), report(Some(4)));
}
