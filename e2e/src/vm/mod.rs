//! Virtual machines that boot for real.
