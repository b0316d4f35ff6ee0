//! The container builds beneath the config layer, and their streams.
