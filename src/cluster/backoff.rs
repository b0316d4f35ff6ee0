//! Waiting ever longer before trying the same thing again.

use std::time::{Duration, Instant};

/// `K` says what was tried. Something else may be tried at once.
pub struct Backoff<K> {
    first: Duration,
    longest: Duration,
    failed: Option<(K, Instant, Duration)>,
}

impl<K: PartialEq> Backoff<K> {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, failed: None }
    }

    /// Notes a failure, and returns how long to wait.
    pub fn fail(&mut self, tried: K) -> Duration {
        let last = self.failed.take().filter(|(before, ..)| *before == tried);
        let wait = last.map_or(self.first, |(.., wait)| (2 * wait).min(self.longest));
        self.failed = Some((tried, Instant::now(), wait));
        wait
    }

    pub fn remaining(&self, next: &K) -> Option<Duration> {
        let (_, at, wait) = self.failed.as_ref().filter(|(tried, ..)| tried == next)?;
        wait.checked_sub(at.elapsed())
    }

    pub fn reset(&mut self) {
        self.failed = None;
    }
}
