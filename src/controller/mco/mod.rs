//! Living beside a Machine Config Operator.

pub(super) mod steer;
