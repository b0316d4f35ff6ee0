//! Which failures of a registry are worth another try, and how long to wait before it.
//!
//! `pull` and `push` retry a whole step, such as an upload, and not its single requests.

use std::time::Duration;

use anyhow::Result;
use backon::{ExponentialBuilder, Retryable};

use super::response::{Broken, Busy, refusal};
use crate::api::describe;

/// With the delay below, about eight seconds in all.
const RETRIES: usize = 5;
const FIRST_DELAY: Duration = Duration::from_millis(200);

/// Runs `attempt` again, with backoff, while it fails in a way that may pass.
pub async fn retrying<T, F: Future<Output = Result<T>>>(attempt: impl FnMut() -> F) -> Result<T> {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(FIRST_DELAY)
        .with_max_times(RETRIES)
        .with_jitter();

    attempt
        .retry(backoff)
        .when(is_temporary)
        .adjust(|error, delay| Some(delay?.max(requested_delay(error))))
        .notify(|error, _| tracing::debug!("trying again: {}", describe(error)))
        .await
}

fn is_temporary(error: &anyhow::Error) -> bool {
    match refusal(error) {
        Some(status) => matches!(status, 408 | 429 | 500 | 502..=599),
        None => error.is::<Broken>() || error.is::<reqwest::Error>(),
    }
}

fn requested_delay(error: &anyhow::Error) -> Duration {
    match error.downcast_ref::<Busy>() {
        Some(Busy(delay)) => *delay,
        None => Duration::ZERO,
    }
}
