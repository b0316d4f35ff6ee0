//! Whether the registry has a pool's target → what the image task does about it.
//!
//! When the target is first seen to be lost, the task makes its image afresh, which brings back
//! whatever the pool's inputs still make. Only a target that is missing after that is put together
//! from the parts that its revision names. `controller::image::restore` does the work.

use std::time::Duration;

use crate::api::reference::ImageRef;

/// How soon a rotated signing key or a lost image is noticed in a pool at rest.
const CHECK_EVERY: Duration = Duration::from_secs(20);

/// Times are on a clock that only goes forward.
#[derive(Default)]
pub struct TargetCheck {
    /// The target that was last seen whole, and when.
    checked: Option<(ImageRef, Duration)>,
    /// The target that was last seen missing.
    missing: Option<ImageRef>,
    /// Why that could not be put together, once it was tried.
    failure: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum TargetStep {
    Sign,
    MakeAfresh,
    PutTogether,
}

/// How a check has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TargetState {
    AsBefore,
    JustLost,
}

impl TargetCheck {
    pub fn is_due(&self, image: &ImageRef, now: Duration) -> bool {
        self.checked
            .as_ref()
            .is_none_or(|(checked, at)| checked != image || now >= *at + CHECK_EVERY)
    }

    pub fn make_due(&mut self) {
        self.checked = None;
    }

    /// Takes in the registry's answer.
    pub fn next(&mut self, image: &ImageRef, exists: bool) -> TargetStep {
        if exists {
            return TargetStep::Sign;
        }
        if self.missing.as_ref() == Some(image) {
            return TargetStep::PutTogether;
        }

        self.missing = Some(image.clone());
        self.failure = None;
        TargetStep::MakeAfresh
    }

    pub fn record_failure(&mut self, why: String) {
        self.failure = Some(why);
    }

    /// Says whether the image had been lost.
    pub fn record_found(&mut self, image: &ImageRef) -> bool {
        self.failure = None;

        self.missing.take().as_ref() == Some(image)
    }

    pub fn record_signed(&mut self, image: &ImageRef, now: Duration) {
        self.checked = Some((image.clone(), now));
    }

    /// The target that cannot be made again, and why.
    pub fn lost(&self) -> Option<(ImageRef, String)> {
        self.missing.clone().zip(self.failure.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_target_is_made_afresh_once_and_is_a_fault_only_if_its_parts_fail_too() {
        let image = ImageRef::numbered(1);
        let mut check = TargetCheck::default();

        assert_eq!(check.next(&image, false), TargetStep::MakeAfresh);
        assert_eq!(check.next(&image, false), TargetStep::PutTogether);
        assert_eq!(check.lost(), None);

        check.record_failure("no lower image".into());
        assert_eq!(check.lost(), Some((image.clone(), "no lower image".into())));

        assert!(check.record_found(&image));
        assert_eq!(check.lost(), None);
    }

    #[test]
    fn a_new_target_is_checked_at_once_and_an_old_one_now_and_then() {
        let [old, new] = [1, 2].map(ImageRef::numbered);
        let mut check = TargetCheck::default();
        check.record_signed(&old, Duration::ZERO);

        assert!(check.is_due(&new, Duration::ZERO));
        assert!(!check.is_due(&old, CHECK_EVERY / 2));
        assert!(check.is_due(&old, CHECK_EVERY));
    }
}
