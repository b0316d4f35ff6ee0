//! Waiting on conditions.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

/// Far more than anything needs on a quiet machine, so that a busy one fails no test.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Calls `probe` until it succeeds. An error means "not yet"; the last one is reported if time runs out.
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Result<T>) -> Result<T> {
    wait_within(PATIENCE, what, probe)
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || {
        ensure!(holds()?, "it did not happen");
        Ok(())
    })
}

pub fn wait_within<T>(
    limit: Duration,
    what: &str,
    mut probe: impl FnMut() -> Result<T>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match probe() {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > limit => {
                return Err(anyhow!(
                    "waited {} s for {what}: {error:#}",
                    limit.as_secs()
                ));
            }
            // Quick things are seen quickly, and slow ones are not slowed further by the asking.
            Err(_) => {
                std::thread::sleep((started.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
            }
        }
    }
}

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// A condition as a `Result`, for closures that end in one.
pub fn require(holds: bool, otherwise: &str) -> Result<()> {
    anyhow::ensure!(holds, "{otherwise}");
    Ok(())
}
