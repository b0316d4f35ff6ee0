//! Waiting on conditions.
//!
//! Nothing in the lab sleeps in the hope that something has happened. It asks until it has, with a
//! limit that only a real failure reaches.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

/// Far more than anything needs on a quiet machine, so that a busy one fails no test.
pub const PATIENCE: Duration = Duration::from_secs(180);

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// Calls `probe` until it succeeds. An error means "not yet"; the last one is reported if time
/// runs out.
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Result<T>) -> Result<T> {
    wait_within(PATIENCE, what, probe)
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || require(holds()?, "it did not happen"))
}

pub fn wait_within<T>(
    limit: Duration,
    what: &str,
    mut probe: impl FnMut() -> Result<T>,
) -> Result<T> {
    let started = Instant::now();

    loop {
        let error = match probe() {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };

        let waited = started.elapsed();
        if waited > limit {
            bail!("waited {} s for {what}: {error:#}", limit.as_secs());
        }

        // Quick things are seen quickly, and slow ones are not slowed further by the asking.
        std::thread::sleep((waited / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

/// A condition as a `Result`, for closures that end in one.
pub fn require(holds: bool, otherwise: &str) -> Result<()> {
    ensure!(holds, "{otherwise}");
    Ok(())
}
