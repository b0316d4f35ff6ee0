//! The role that turns MachineConfigs into images and moves pools onto them.

mod cache;
pub mod inputs;
mod leader;
pub mod mco;
