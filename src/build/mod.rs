//! Everything that makes an image: rendering, the container builds, and the config layer on top.
//!
//! `plan::build` decides, and this acts. `builder` is the way in for the builds, and `append` for
//! the config layer.

pub mod append;
pub mod backend;
pub mod builder;
pub mod catalog;
mod content_store;
mod context;
pub mod render;
pub mod revision_images;
mod runner;
mod snapshot;
pub mod workspace;

pub use self::runner::contents as volume_contents;
