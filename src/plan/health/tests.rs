//! Nodes followed second by second through a change, with made-up observations.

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

/// How a check ended, and at which second.
#[derive(Debug, PartialEq)]
enum End {
    Passed(u64),
    Failed(u64),
    Undecided,
}

struct Followed {
    end: End,
    /// Each message on the way, without repeats.
    messages: Vec<String>,
}

/// Looks once a second for five minutes.
fn follow(baseline: &Baseline, has_booted: bool, look: impl Fn(u64) -> Observation) -> Followed {
    let healthy_units = [KUBELET.to_owned()];
    let check = Check {
        baseline,
        healthy_units: &healthy_units,
        has_booted,
        timeout: Span::seconds(900),
    };
    let mut watch = Watch::default();
    let mut messages = Vec::new();

    let mut end = End::Undecided;
    for second in 0..300 {
        let Some(symptom) = watch.judge(&check, &look(second)) else {
            end = End::Passed(second);
            break;
        };

        messages.push(symptom.message);
        if symptom.severity == Severity::Final {
            end = End::Failed(second);
            break;
        }
    }

    messages.dedup();
    Followed { end, messages }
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
            follow(&baseline, false, well).end,
            End::Passed(seconds),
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
        not_ready: match second {
            ..32 => None,
            _ => Some("container runtime is down".into()),
        },
        ..well(second)
    };

    let Followed { end, messages } = follow(&restarted("containerd.service", true), false, look);

    assert_eq!(end, End::Failed(62));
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
        not_ready: match second {
            ..200 => Some(String::new()),
            _ => None,
        },
        ..well(second)
    };

    assert_eq!(follow(&baseline, false, look).end, End::Passed(200));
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

    let Followed { end, messages } = follow(&restarted(KUBELET, true), false, look);

    assert_eq!(end, End::Failed(42));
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

    let Followed { end, messages } = follow(&restarted(KUBELET, false), false, look);

    assert_eq!(end, End::Undecided);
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
        follow(&baseline, false, with("inactive")).end,
        End::Passed(0)
    );

    let failed = follow(&baseline, false, with("failed"));
    assert_eq!(failed.end, End::Failed(0));
    assert_eq!(failed.messages, ["a.service has failed"]);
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
        follow(&Baseline::default(), true, until(80)).end,
        End::Passed(80)
    );
    assert_eq!(
        follow(&Baseline::default(), true, until(999)).end,
        End::Failed(100)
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

    let Followed { end, messages } = follow(&baseline, true, look);
    assert_eq!(end, End::Passed(70));
    assert_eq!(messages, ["the static pod etcd-a is not Ready"]);

    assert_eq!(follow(&baseline, true, well).end, End::Undecided);
    assert_eq!(follow(&removes_it, true, well).end, End::Passed(0));
}

#[test]
fn only_static_pods_that_were_ready_must_come_back() {
    let pods = [("etcd".into(), Some(vec![])), ("broken".into(), None)];
    let changing = ["/etc/kubernetes/manifests/etcd.yaml".to_owned()];

    let baseline = Baseline::of_static_pods(pods.into(), &changing);

    assert_eq!(Vec::from_iter(baseline.static_pods.keys()), ["etcd"]);
    assert!(baseline.changes_manifests);
    assert!(!Baseline::of_static_pods([].into(), &changing).changes_manifests);
}

#[test]
fn after_a_reboot_only_a_report_of_this_boot_counts() {
    for (has_booted, is_of_this_boot, is_stale) in [
        (true, false, true),
        (true, true, false),
        (false, false, false),
    ] {
        let check = Check {
            baseline: &Baseline::default(),
            healthy_units: &[],
            has_booted,
            timeout: Span::seconds(1),
        };

        assert_eq!(check.stale_report(is_of_this_boot).is_some(), is_stale);
    }
}
