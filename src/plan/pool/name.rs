//! Whether a pool's name can serve for the labels and streams that are named after it.
//!
//! `laminate enable` refuses one that cannot, and the controller holds such a pool.

use crate::api::names::{self, MAX_POOL_NAME};
use crate::api::stream;

/// `layered` are the names of the layered pools, with or without this one.
pub fn problem(pool: &str, layered: &[String]) -> Option<String> {
    if !names::is_pool_name(pool) {
        return Some(format!(
            "MachineConfigPool {pool}: metadata.name has over {MAX_POOL_NAME} characters, and must \
             fit in a label; make the pool again under a shorter name"
        ));
    }

    let streams = |pool: &str| stream::OF_A_POOL.map(|suffix| stream::name(pool, suffix));
    let own = streams(pool);

    // Two names can come out alike only if one starts with the other.
    let is_close = |other: &&String| other.starts_with(pool) || pool.starts_with(other.as_str());
    for other in layered
        .iter()
        .filter(|other| *other != pool)
        .filter(is_close)
    {
        if let Some(shared) = streams(other).iter().find(|name| own.contains(name)) {
            return Some(format!(
                "the pools {pool} and {other} would share ImageStream {shared}; make one of them \
                 again under another name"
            ));
        }
    }

    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_must_fit_in_a_label() {
        assert_eq!(problem(&"a".repeat(63), &[]), None);
        assert!(problem(&"a".repeat(64), &[]).unwrap().contains("shorter"));
    }

    #[test]
    fn no_two_pools_share_a_stream() {
        let layered = ["worker", "worker-gpu", "worker-external"].map(String::from);

        assert_eq!(problem("worker-gpu", &layered), None);
        for pool in ["worker", "worker-external"] {
            let problem = problem(pool, &layered).unwrap();
            assert!(problem.contains("worker-external-base"), "{problem}");
        }
    }
}
