//! From a base and a rendered config to a pushed image.

pub mod append;
pub mod ladder;
pub mod remote;
