//! A history and the newest image → the next entry, and the target.
