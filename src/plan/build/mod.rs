//! The decisions behind the image that a pool's config layer goes on.
//!
//! ```text
//! base ─► packages stage ─► custom stage ─► (the config layer)
//! ```
//!
//! `base` and `tags` find the base, `stages` lists what is built on it, and `stage` sees one of
//! those through. They return the `action`s that `build::builder` carries out. `laminate plan`
//! runs the same loop and drops the actions.

pub mod action;
pub mod base;
pub mod cleanup;
pub mod context;
pub mod facts;
pub mod inputs;
pub mod native;
pub mod objects;
pub mod output;
pub mod recipe;
pub mod report;
pub mod stage;
pub mod stages;
pub mod tags;
