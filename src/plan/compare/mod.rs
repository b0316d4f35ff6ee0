//! Two revisions → what differs between them, for people.
