//! The one door to a node: its OS tool, its systemd and the files beneath its root.
