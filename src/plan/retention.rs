//! A history and what is in use → what to collect.
