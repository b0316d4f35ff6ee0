//! What the daemon writes on its Node.

use std::collections::BTreeMap;

use super::failed_on_image_2;
use crate::api::names;
use crate::api::node::{FailureKind, Report};
use crate::plan::daemon::report::{self, Findings};
use crate::plan::simulation::goal;

#[test]
fn a_failure_is_reported_once_and_only_on_a_node_with_an_order() {
    let journal = failed_on_image_2(None);
    let findings = Findings::default();

    let mut on_node = BTreeMap::from([(names::STAGE_IMAGE.to_owned(), goal(2).to_string())]);
    assert!(report::changes(&on_node, &journal, &findings).is_empty());

    on_node.insert(names::ORDER.to_owned(), "{}".to_owned());
    for (name, value) in report::changes(&on_node, &journal, &findings) {
        on_node.insert(name.to_owned(), value.unwrap());
    }

    let report: Report = serde_json::from_str(&on_node[names::REPORT]).unwrap();
    assert_eq!(report.failure.unwrap().kind, FailureKind::Check);
    assert_eq!(on_node[names::STATE], "Degraded");
    assert!(report::changes(&on_node, &journal, &findings).is_empty());
}
