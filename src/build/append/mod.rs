//! Appends the config layer in-process.
