//! The versions of Ignition's spec that laminate reads. Each section's decoder is told which.

use anyhow::{Result, bail};

/// Oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    V2_2,
    V3_0,
    V3_1,
    V3_2,
    V3_3,
    V3_4,
    V3_5,
    V3_6,
}

impl Version {
    pub fn parse(text: &str) -> Result<Self> {
        match text {
            "2.2.0" => Ok(Self::V2_2),
            "3.0.0" => Ok(Self::V3_0),
            "3.1.0" => Ok(Self::V3_1),
            "3.2.0" => Ok(Self::V3_2),
            "3.3.0" => Ok(Self::V3_3),
            "3.4.0" => Ok(Self::V3_4),
            "3.5.0" => Ok(Self::V3_5),
            "3.6.0" => Ok(Self::V3_6),
            "" => bail!("it is missing; set it to 3.4.0, or to 2.2.0 or any of 3.0.0 to 3.6.0"),
            _ => bail!("{text:?} is not supported; use 2.2.0, or one of 3.0.0 to 3.6.0"),
        }
    }

    pub fn is_2(self) -> bool {
        self == Self::V2_2
    }
}
