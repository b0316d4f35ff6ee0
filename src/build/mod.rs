//! Everything that makes an image: rendering, the ladder of container builds, and the config layer on top.

pub mod append;
pub mod builder;
pub mod catalog;
pub mod logs;
pub mod render;
mod runner;
mod snapshot;

pub use self::runner::contents as volume_contents;
