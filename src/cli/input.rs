//! Reads MachineConfigs from files, directories and standard input.
