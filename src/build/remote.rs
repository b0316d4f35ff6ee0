//! Fetches the remote sources that MachineConfigs name.
