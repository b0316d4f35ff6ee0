//! Checks a base or an external image against the pool's `baseVerification`.
//!
//! `plan::build::base` says what the pool does about one that fails. An image whose signatures
//! cannot be read fails too.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Builder;
use crate::api::reference::ImageRef;
use crate::api::{describe, lock};
use crate::image::Unfit;
use crate::plan::build::base::{self, Trust};
use crate::plan::build::facts::ImageFacts;
use crate::registry::signing::{Untrusted, Verifier};

/// A signature often comes a moment after its image. A pass asks again after this long at most.
const REFUSAL_LIFE: Duration = Duration::from_secs(30);

/// By [`base::verification`], with when each was found.
pub type Verified = Mutex<HashMap<String, (Trust, Instant)>>;

impl Builder {
    pub(super) async fn trust(&self, facts: &ImageFacts<'_>, image: &ImageRef) -> Result<Trust> {
        let pool = facts.name();
        let Some(id) = base::verification(facts, image) else {
            return Ok(Trust::Trusted);
        };
        if base::was_verified(&pool, &|name| self.stream(name), &id) {
            return Ok(Trust::Trusted);
        }

        let life = REFUSAL_LIFE.min(self.workspace.settings.builds.base_poll_interval.duration());
        let known = lock(&self.verified).get(&id).cloned();
        let trust = match known {
            Some((Trust::Trusted, _)) => Trust::Trusted,
            Some((refused, at)) if at.elapsed() < life => refused,
            _ => {
                let trust = self.verify(facts, image).await?;
                lock(&self.verified).insert(id, (trust.clone(), Instant::now()));
                trust
            }
        };

        Ok(match trust {
            Trust::Trusted => Trust::Trusted,
            Trust::Refused(why) => Trust::Refused(format!("LayeredPool {pool}: {why}")),
        })
    }

    async fn verify(&self, facts: &ImageFacts<'_>, image: &ImageRef) -> Result<Trust> {
        let verification = facts.layered.spec.base_verification.as_ref();
        let keys = verification.map_or(&[][..], |verification| &verification.public_keys);

        let unfit = |error: anyhow::Error| Unfit(format!("LayeredPool {}: {error}", facts.name()));
        let Some(verifier) = Verifier::for_bases(keys).map_err(unfit)? else {
            return Ok(Trust::Trusted);
        };

        Ok(
            match verifier
                .verify(&self.workspace.appender.registry, image)
                .await
            {
                Ok(()) => Trust::Trusted,
                Err(error) if error.is::<Untrusted>() => Trust::Refused(error.to_string()),
                Err(error) => {
                    Trust::Refused(format!("{image} cannot be verified: {}", describe(&error)))
                }
            },
        )
    }
}
