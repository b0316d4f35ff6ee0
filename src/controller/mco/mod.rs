//! Living beside a Machine Config Operator: finding it, and handing it images.

pub mod detect;
pub mod handover;
pub(super) mod steer;
