//! The role that turns MachineConfigs into images and moves pools onto them.
