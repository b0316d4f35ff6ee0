//! The end-to-end tests: the real binary against real servers. One program, so that they run side by side.
