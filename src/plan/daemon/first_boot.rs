//! What a new machine remembers of its way to the pool's image → whether it is there, or tries on.
//!
//! The note is written before each reboot. So the machine reboots only a few times, whatever goes
//! wrong, and does not set out again when the tag moves meanwhile.

use serde::{Deserialize, Serialize};

use super::journal::MAX_TRIES;
use crate::config::kernel_arguments;

pub const VERSION: u32 = 1;

/// What the machine has rebooted for. It is a stored format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Note {
    pub version: u32,
    /// The ostree commit of the image.
    pub checksum: String,
    pub kernel_arguments: Vec<String>,
    pub reboots: u32,
}

#[derive(Debug, PartialEq)]
pub enum FirstBootStep {
    /// Stages the image, after this many reboots that did not reach it.
    Stage {
        reboots: u32,
    },
    Finish,
    GiveUp,
}

/// `booted` is the commit that the machine runs.
pub fn next(note: Option<&Note>, booted: &str, command_line: &[String]) -> FirstBootStep {
    let Some(note) = note else {
        return FirstBootStep::Stage { reboots: 0 };
    };
    let has_arguments = kernel_arguments::satisfied(command_line, &[], &note.kernel_arguments);

    if booted == note.checksum && has_arguments {
        FirstBootStep::Finish
    } else if note.reboots >= MAX_TRIES {
        FirstBootStep::GiveUp
    } else {
        FirstBootStep::Stage {
            reboots: note.reboots,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_needs_both_image_and_arguments_and_does_not_reboot_for_ever() {
        let after = |reboots: u32, booted: &str, line: &str| {
            let note = Note {
                version: VERSION,
                checksum: "pool".into(),
                kernel_arguments: vec!["a".into()],
                reboots,
            };
            next(Some(&note), booted, &kernel_arguments::split(line))
        };

        assert_eq!(after(1, "stock", "a"), FirstBootStep::Stage { reboots: 1 });
        assert_eq!(after(2, "pool", "rw"), FirstBootStep::Stage { reboots: 2 });
        assert_eq!(after(MAX_TRIES, "pool", "rw a"), FirstBootStep::Finish);
        assert_eq!(after(MAX_TRIES, "stock", "rw"), FirstBootStep::GiveUp);
    }
}
