//! Who can open a grant, in each of its formats.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use kube::ResourceExt;

use super::cipher::KEY_LEN;
use super::{ClusterKey, GRANT_VERSION, NodeKey};
use crate::api::node::{Grant, Report};
use crate::config::secrets::Secrets;

/// What a daemon of the first release says, and one of this.
const VERSIONS: [Option<u32>; 2] = [None, Some(GRANT_VERSION)];

fn secrets() -> Secrets {
    [("id".to_owned(), bytes::Bytes::from_static(b"hunter2"))].into()
}

fn report(public_key: String, grant_version: Option<u32>) -> Report {
    Report {
        public_key,
        grant_version,
        ..Report::default()
    }
}

#[test]
fn a_grant_is_in_the_format_that_its_node_reads_and_opens_for_that_node_alone() {
    let cluster = ClusterKey::fixed(1);
    let node = NodeKey::generate().unwrap();
    let restarted = NodeKey::from_bytes(&node.to_bytes()).unwrap();
    let sealed = cluster.seal("worker", &secrets()).unwrap();

    for version in VERSIONS {
        let grant = cluster
            .grant(&sealed.name_any(), &report(node.public(), version))
            .unwrap();

        assert_eq!(grant.version, version);
        assert_eq!(restarted.open(&grant, &sealed).unwrap(), secrets());
        assert!(NodeKey::generate().unwrap().open(&grant, &sealed).is_err());
    }
}

#[test]
fn a_grant_does_not_open_another_pools_config_map() {
    let cluster = ClusterKey::fixed(1);
    let node = NodeKey::generate().unwrap();
    let ours = cluster.seal("worker", &secrets()).unwrap();
    let theirs = cluster.seal("infra", &secrets()).unwrap();

    for version in VERSIONS {
        let grant = cluster
            .grant(&ours.name_any(), &report(node.public(), version))
            .unwrap();
        let renamed = Grant {
            config_map: theirs.name_any(),
            ..grant.clone()
        };

        assert!(node.open(&grant, &theirs).is_err());
        assert!(node.open(&renamed, &theirs).is_err());
    }
}

#[test]
fn a_malformed_public_key_is_an_error() {
    for version in VERSIONS {
        for key in ["", "!", "AAAA", &BASE64.encode([0; KEY_LEN])] {
            let grant = ClusterKey::fixed(1).grant("name", &report(key.into(), version));

            assert!(grant.is_err(), "{key:?}");
        }
    }
}
