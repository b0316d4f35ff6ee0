//! A lab node's machine: its sysroot, its systemd and its reboots.
