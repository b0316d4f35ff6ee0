//! Why a step of the controller failed, in the form that decisions take it.
//!
//! Executors return `anyhow` errors. `controller::errors` gives each its kind, once, and the kind
//! chooses both the condition that shows it and the way that it is tried again.

#[derive(Clone, Debug, PartialEq)]
pub struct StepError {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The MachineConfigs are wrong. Only an edit helps, so it is not tried again.
    Config,
    /// The configs cannot go on this base. An edit of either helps.
    Unfit,
    /// A MachineConfig's remote source could not be had.
    RemoteSource,
    /// The API server or a registry said no, or the registry did not answer.
    Refused,
    /// The API server did not answer, and so could not be told of it either.
    Outage,
    /// An object has changed since it was read, and its watch brings the next pass.
    Conflict,
}

impl ErrorKind {
    pub fn error(self, message: impl Into<String>) -> StepError {
        StepError {
            kind: self,
            message: message.into(),
        }
    }

    /// Whether it passes with no help, and so makes no pool degraded.
    pub fn is_passing(self) -> bool {
        matches!(self, Self::Outage | Self::Conflict)
    }
}
