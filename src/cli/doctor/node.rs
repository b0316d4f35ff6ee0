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

/// One part of a node's line.
struct Remark {
    grade: Grade,
    text: String,
}

impl Grade {
    fn remark(self, text: &str) -> Remark {
        Remark {
            grade: self,
            text: text.to_owned(),
        }
    }
}

pub(super) fn finding(node: &NodeView) -> Finding {
    let mut remarks = match &node.annotations.report {
        Some(report) => of_report(report, &node.annotations),
        None => {
            let silent = "its daemon has not reported; if that lasts, look at its pod";
            vec![Grade::Warning.remark(silent)]
        }
    };
    if let Some(trouble) = node.trouble() {
        remarks.push(Grade::Failed.remark(trouble));
    }

    let worst = remarks.iter().map(|remark| remark.grade).max();
    let texts: Vec<String> = remarks.into_iter().map(|remark| remark.text).collect();

    Finding {
        check: format!("node {}", node.name),
        ok: worst != Some(Grade::Failed),
        warning: worst == Some(Grade::Warning),
        message: texts.join("; "),
    }
}

fn of_report(report: &Report, annotations: &NodeAnnotations) -> Vec<Remark> {
    let mut remarks = vec![
        Grade::Ok.remark(&report.backend),
        of_image(report, annotations),
        of_boot_fallback(report),
    ];

    for warning in &report.warnings {
        remarks.push(Grade::Warning.remark(warning));
    }
    remarks
}

fn of_image(report: &Report, annotations: &NodeAnnotations) -> Remark {
    if let Some(failure) = &report.failure {
        let what = match failure.kind {
            FailureKind::Pull => "cannot pull",
            FailureKind::Refused => "refuses the image",
            FailureKind::Check | FailureKind::Host => "went back from the image",
        };
        return Grade::Failed.remark(&format!("{what}: {}", failure.message));
    }

    let asked = &annotations.stage_image;
    if asked.is_some() && *asked == annotations.staged_image {
        return Grade::Ok.remark("can pull; refuses nothing");
    }

    Grade::Warning.remark("has not downloaded the image yet, so ask again")
}

fn of_boot_fallback(report: &Report) -> Remark {
    let means = match report.boot_fallback {
        Some(BootFallback::Greenboot) => "greenboot",
        Some(BootFallback::BootCounter) => "GRUB's boot_counter",
        Some(BootFallback::CustomConfig) => "GRUB's custom.cfg",
        Some(BootFallback::None) => {
            let risk = "has no boot fallback, so an image that cannot boot needs its console";
            return Grade::Warning.remark(risk);
        }
        None => return Grade::Warning.remark("does not say whether it has a boot fallback"),
    };

    Grade::Ok.remark(&format!("has a boot fallback, by {means}"))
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

        assert!(sound.ok);

        assert!(!sound.warning);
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
            health: Health::NotReady,
            ..staged()
        });

        assert!(without_fallback.ok);

        assert!(without_fallback.warning);
        assert!(!unable.ok);
        assert!(unable.message.contains("cannot pull: unknown authority"));
        assert!(!sick.ok);
        assert!(sick.message.contains("not Ready"));
    }
}
