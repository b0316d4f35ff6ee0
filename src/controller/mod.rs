//! The role that turns MachineConfigs into images and moves pools onto them.

pub mod inputs;
mod leader;
pub mod mco;
