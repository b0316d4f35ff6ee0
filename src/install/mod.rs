//! The objects that make up an installation.
