use super::*;

const KUBELET: &str = kubelet::KUBELET;

/// Each is a name, a state (or `masked` or `not-found`), and a number of restarts.
pub fn units(states: &[(&str, &str, u32)]) -> Units {
    let state = |&(name, state, restarts): &(&str, &str, u32)| {
        let (load, active) = if matches!(state, "masked" | "not-found") {
            (state, "inactive")
        } else {
            ("loaded", state)
        };
        let state = UnitState {
            load: load.into(),
            active: active.into(),
            invocation: restarts.to_string(),
            restarts,
        };
        (name.to_owned(), state)
    };

    states.iter().map(state).collect()
}

/// A Ready node whose change restarted this unit.
fn restarted(unit: &str, is_trial: bool) -> Baseline {
    Baseline {
        is_trial,
        was_ready: true,
        taken: vec![Step::Restart(unit.into())],
        restarts: [(unit.into(), 0), (KUBELET.into(), 0)].into(),
        ..Baseline::default()
    }
}

fn well(second: u64) -> Observation {
    Observation {
        units: units(&[
            (KUBELET, "active", 0),
            ("containerd.service", "active", 0),
            ("a.service", "active", 0),
        ]),
        heartbeat: Some((second / 10).to_string()),
        at: Duration::from_secs(second),
        ..Observation::default()
    }
}

/// Looks once a second for five minutes. Returns when and how the check ended, and each message on the way.
fn follow(
    baseline: &Baseline,
    has_booted: bool,
    look: impl Fn(u64) -> Observation,
) -> (Option<(u64, bool)>, Vec<String>) {
    let healthy_units = [KUBELET.to_owned()];
    let check = Check {
        baseline,
        healthy_units: &healthy_units,
        has_booted,
        timeout: Span::seconds(900),
    };
    let mut watch = Watch::default();
    let mut messages = Vec::new();

    for second in 0..300 {
        let Some(fault) = watch.judge(&check, &look(second)) else {
            return (Some((second, true)), messages);
        };
        messages.push(fault.message);
        messages.dedup();
        if fault.severity == Severity::Final {
            return (Some((second, false)), messages);
        }
    }

    (None, messages)
}

#[test]
fn only_a_change_that_could_break_the_node_is_watched_and_the_first_node_longest() {
    let reloads_crio = Baseline {
        taken: vec![Step::ReloadIfPresent("crio.service".into())],
        ..Baseline::default()
    };

    for (baseline, seconds) in [
        (
            Baseline {
                is_trial: true,
                ..Baseline::default()
            },
            0,
        ),
        (restarted("a.service", false), 0),
        (restarted(KUBELET, false), 10),
        (reloads_crio, 10),
        (restarted("containerd.service", false), 45),
        (restarted("a.service", true), 45),
    ] {
        assert_eq!(
            follow(&baseline, false, well).0,
            Some((seconds, true)),
            "{baseline:?}"
        );
    }
}

#[test]
fn a_watch_fits_in_a_short_timeout() {
    let baseline = restarted("a.service", true);
    let check = Check {
        baseline: &baseline,
        healthy_units: &[],
        has_booted: false,
        timeout: Span::seconds(20),
    };

    assert_eq!(check.watch(), Duration::from_secs(10));
}

#[test]
fn a_broken_runtime_fails_although_its_unit_runs_and_the_node_was_ready() {
    let look = |second| Observation {
        not_ready: (second >= 32).then(|| "container runtime is down".into()),
        ..well(second)
    };

    let (ended, messages) = follow(&restarted("containerd.service", true), false, look);

    assert_eq!(ended, Some((62, false)));
    assert_eq!(
        messages.last().unwrap(),
        "the Node turned NotReady: container runtime is down"
    );
}

#[test]
fn a_node_that_was_not_ready_before_gets_its_whole_timeout() {
    let baseline = Baseline {
        was_ready: false,
        ..restarted("a.service", false)
    };
    let look = |second| Observation {
        not_ready: (second < 200).then(String::new),
        ..well(second)
    };

    assert_eq!(follow(&baseline, false, look).0, Some((200, true)));
}

#[test]
fn a_crashing_kubelet_fails_at_its_third_restart_with_one_message_until_then() {
    let look = |second: u64| {
        let state = if second % 14 < 4 {
            "active"
        } else {
            "activating"
        };
        Observation {
            units: units(&[(KUBELET, state, (second / 14) as u32)]),
            ..well(second)
        }
    };

    let (ended, messages) = follow(&restarted(KUBELET, true), false, look);

    assert_eq!(ended, Some((42, false)));
    assert_eq!(
        messages,
        [
            "kubelet.service has not run steadily for 45 s",
            "kubelet.service keeps exiting"
        ]
    );
}

#[test]
fn a_kubelet_that_runs_and_is_not_heard_from_does_not_pass() {
    let look = |second| Observation {
        heartbeat: Some("old".into()),
        ..well(second)
    };

    let (ended, messages) = follow(&restarted(KUBELET, false), false, look);

    assert_eq!(ended, None);
    assert!(
        messages
            .last()
            .unwrap()
            .contains("has not reached the API server")
    );
}

#[test]
fn a_restarted_unit_may_end_but_not_fail() {
    let with = |state: &'static str| {
        move |second| Observation {
            units: units(&[("a.service", state, 0)]),
            ..well(second)
        }
    };
    let baseline = restarted("a.service", false);

    assert_eq!(
        follow(&baseline, false, with("inactive")).0,
        Some((0, true))
    );
    assert_eq!(
        follow(&baseline, false, with("failed")),
        (Some((0, false)), vec!["a.service has failed".into()])
    );
}

#[test]
fn a_boot_allows_a_slow_start() {
    let until = |last: u64| {
        move |second: u64| {
            let state = if second < last {
                "activating"
            } else {
                "active"
            };
            Observation {
                units: units(&[(KUBELET, state, (second.min(last) / 10) as u32)]),
                ..well(second)
            }
        }
    };

    assert_eq!(
        follow(&Baseline::default(), true, until(80)).0,
        Some((80, true))
    );
    assert_eq!(
        follow(&Baseline::default(), true, until(999)).0,
        Some((100, false))
    );
}

#[test]
fn a_control_plane_node_passes_only_once_its_static_pods_are_ready_in_this_boot() {
    let baseline = Baseline {
        static_pods: [("etcd-a".into(), vec!["old".into()])].into(),
        ..Baseline::default()
    };
    let look = |second| {
        let containers = match second {
            ..20 => Some(vec!["old".into()]),
            20..70 => None,
            _ => Some(vec!["new".into()]),
        };
        Observation {
            static_pods: [("etcd-a".into(), containers)].into(),
            ..well(second)
        }
    };
    let removes_it = Baseline {
        changes_manifests: true,
        ..baseline.clone()
    };

    assert_eq!(
        follow(&baseline, true, look),
        (
            Some((70, true)),
            vec!["the static pod etcd-a is not Ready".into()]
        )
    );
    assert_eq!(follow(&baseline, true, well).0, None);
    assert_eq!(follow(&removes_it, true, well).0, Some((0, true)));
}
