//! Gives an executor's error the kind that decisions go by.
//!
//! This is the one place in the controller that looks at an error's type.

use crate::api::describe;
use crate::api::error::{ErrorKind, StepError};
use crate::build::render::Unfetched;
use crate::cluster::{is_conflict, is_outage};
use crate::image::Unfit;

pub fn classify(error: &anyhow::Error) -> StepError {
    let kind = if error.is::<Unfetched>() {
        ErrorKind::RemoteSource
    } else if error.is::<Unfit>() {
        ErrorKind::Unfit
    } else if is_conflict(error) {
        ErrorKind::Conflict
    } else if is_outage(error) {
        ErrorKind::Outage
    } else {
        ErrorKind::Refused
    };

    kind.error(describe(error))
}

/// Rendering reads nothing but the configs and their remote sources.
pub fn of_render(error: &anyhow::Error) -> StepError {
    let error = classify(error);

    match error.kind {
        ErrorKind::RemoteSource => error,
        _ => ErrorKind::Config.error(error.message),
    }
}

/// A conflict is routine.
pub fn log(error: &StepError) {
    if error.kind != ErrorKind::Conflict {
        tracing::warn!("{}", error.message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_servers_answer_chooses_the_kind() {
        let kinds = [403, 409, 429, 503].map(|code| {
            let status = serde_json::from_value(serde_json::json!({"code": code})).unwrap();
            classify(&anyhow::Error::from(kube::Error::Api(status)).context("creating")).kind
        });

        assert_eq!(
            kinds,
            [
                ErrorKind::Refused,
                ErrorKind::Conflict,
                ErrorKind::Outage,
                ErrorKind::Outage
            ]
        );
    }
}
