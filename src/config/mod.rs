//! MachineConfigs → one checked, merged, rendered config.

pub mod rendered;
