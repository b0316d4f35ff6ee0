//! Waiting ever longer before trying the same thing again.
//!
//! Each wait is shortened at random by up to half, so that a fleet does not meet a recovering
//! server in step.

use std::time::{Duration, Instant};

/// `K` says what was tried. Something else may be tried at once.
pub struct Backoff<K> {
    first: Duration,
    longest: Duration,
    failed: Option<Failed<K>>,
}

struct Failed<K> {
    tried: K,
    /// The wait before it was shortened.
    step: Duration,
    until: Instant,
}

impl<K: PartialEq> Backoff<K> {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            failed: None,
        }
    }

    /// Notes a failure, and returns how long to wait.
    pub fn fail(&mut self, tried: K) -> Duration {
        let step = match &self.failed {
            Some(last) if last.tried == tried => (2 * last.step).min(self.longest),
            _ => self.first,
        };
        let wait = step.mul_f64(1.0 - fastrand::f64() / 2.0);

        self.failed = Some(Failed {
            tried,
            step,
            until: Instant::now() + wait,
        });
        wait
    }

    pub fn remaining(&self, next: &K) -> Option<Duration> {
        let failed = self.failed.as_ref()?;
        if failed.tried != *next {
            return None;
        }

        failed.until.checked_duration_since(Instant::now())
    }

    pub fn reset(&mut self) {
        self.failed = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_a_limit_and_two_processes_do_not_agree() {
        fastrand::seed(1);
        let waits = || {
            let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(8));
            [(); 4].map(|()| backoff.fail(()).as_secs_f64())
        };

        let one = waits();
        let other = waits();

        for (wait, step) in one.iter().zip([2.0, 4.0, 8.0, 8.0]) {
            assert!((step / 2.0..=step).contains(wait), "{one:?}");
        }
        assert!(one.iter().zip(other).all(|(one, other)| *one != other));
    }
}
