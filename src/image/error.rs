//! The two ways in which making a layer fails. Callers tell them apart to know whether to retry.

/// The config cannot go on this base. Trying again will not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unfit(pub String);

/// The layer needs a file of the base whose bytes are not among the facts. Fetch it and try again.
#[derive(Debug, thiserror::Error)]
#[error("the bytes of the base's {path} are needed")]
pub struct Needs {
    pub path: String,
    pub sha256: String,
}
