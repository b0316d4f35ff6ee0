//! What a node's daemon has reported → one line of `laminate doctor`.
//!
//! A daemon downloads and examines the pool's image even while the pool is paused, so its report
//! tells what a reboot would meet before there is one.

use super::Finding;
use crate::api::node::{BootFallback, FailureKind, NodeAnnotations, Report};
use crate::plan::rollout::node::NodeView;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Ok,
    Warning,
    Failed,
}

pub(super) fn finding(node: &NodeView) -> Finding {
    let mut facts = match &node.annotations.report {
        Some(report) => of_report(report, &node.annotations),
        None => vec![(
            Grade::Warning,
            "its daemon has not reported; if that lasts, look at its pod".to_owned(),
        )],
    };
    facts.extend(
        node.trouble()
            .map(|trouble| (Grade::Failed, trouble.to_owned())),
    );

    let worst = facts.iter().map(|(grade, _)| *grade).max();
    let words: Vec<String> = facts.into_iter().map(|(_, words)| words).collect();

    Finding {
        check: format!("node {}", node.name),
        ok: worst != Some(Grade::Failed),
        warning: worst == Some(Grade::Warning),
        message: words.join("; "),
    }
}

fn of_report(report: &Report, exchange: &NodeAnnotations) -> Vec<(Grade, String)> {
    let mut facts = vec![
        (Grade::Ok, report.backend.clone()),
        of_image(report, exchange),
    ];

    facts.push(match report.boot_fallback {
        Some(BootFallback::Greenboot) => {
            (Grade::Ok, "has a boot fallback, by greenboot".to_owned())
        }
        Some(BootFallback::BootCounter) => (
            Grade::Ok,
            "has a boot fallback, by GRUB's boot_counter".to_owned(),
        ),
        Some(BootFallback::CustomConfig) => (
            Grade::Ok,
            "has a boot fallback, by GRUB's custom.cfg".to_owned(),
        ),
        Some(BootFallback::None) => (
            Grade::Warning,
            "has no boot fallback, so an image that cannot boot needs its console".to_owned(),
        ),
        None => (
            Grade::Warning,
            "does not say whether it has a boot fallback".to_owned(),
        ),
    });
    facts.extend(
        report
            .warnings
            .iter()
            .map(|warning| (Grade::Warning, warning.clone())),
    );

    facts
}

fn of_image(report: &Report, exchange: &NodeAnnotations) -> (Grade, String) {
    if let Some(failure) = &report.failure {
        let what = match failure.kind {
            FailureKind::Pull => "cannot pull",
            FailureKind::Refused => "refuses the image",
            FailureKind::Check | FailureKind::Host => "went back from the image",
        };
        return (Grade::Failed, format!("{what}: {}", failure.message));
    }

    let asked = exchange.stage_image.as_ref();
    if asked.is_some() && asked == exchange.staged_image.as_ref() {
        return (Grade::Ok, "can pull; refuses nothing".to_owned());
    }

    (
        Grade::Warning,
        "has not downloaded the image yet, so ask again".to_owned(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::node::{Failure, Goal};
    use crate::api::reference::ImageRef;
    use crate::plan::rollout::node::Health;

    fn staged() -> NodeView {
        let image = Some(ImageRef::numbered(1));
        let report = Report {
            backend: "bootc".into(),
            boot_fallback: Some(BootFallback::CustomConfig),
            ..Report::default()
        };
        let annotations = NodeAnnotations {
            stage_image: image.clone(),
            staged_image: image,
            report: Some(report),
            ..NodeAnnotations::default()
        };

        NodeView {
            annotations,
            ..NodeView::default()
        }
    }

    fn changed(change: impl FnOnce(&mut Report)) -> Finding {
        let mut node = staged();
        change(node.annotations.report.as_mut().unwrap());
        finding(&node)
    }

    #[test]
    fn a_sound_node_says_what_it_has() {
        let sound = finding(&staged());

        assert!(sound.ok && !sound.warning);
        assert_eq!(
            sound.message,
            "bootc; can pull; refuses nothing; has a boot fallback, by GRUB's custom.cfg"
        );
    }

    #[test]
    fn a_missing_fallback_warns_and_a_failed_pull_or_a_sick_node_fails() {
        let failure = Failure {
            goal: Goal::Original,
            kind: FailureKind::Pull,
            message: "unknown authority".into(),
        };

        let without_fallback = changed(|report| report.boot_fallback = Some(BootFallback::None));
        let unable = changed(|report| report.failure = Some(failure));
        let sick = finding(&NodeView {
            health: Health::Bad,
            ..staged()
        });

        assert!(without_fallback.ok && without_fallback.warning);
        assert!(!unable.ok && unable.message.contains("cannot pull: unknown authority"));
        assert!(!sick.ok && sick.message.contains("not Ready"));
    }
}
