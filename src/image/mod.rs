//! A rendered config and facts about the image below → a layer and a manifest.

pub mod record;
