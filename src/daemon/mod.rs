//! The role that runs on each node.
