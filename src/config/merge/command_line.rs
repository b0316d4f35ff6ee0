//! Gathers the kernel arguments of all configs, and checks that they fit on one command line.
//!
//! The kernel cuts a longer line short. A node that loses `ostree=` that way does not boot, and
//! so cannot roll itself back.

use anyhow::{Result, bail};

use crate::config::input::Title;
use crate::config::kernel_arguments;

/// x86 keeps 2,048 bytes of a command line. ostree's own argument, without which no node boots,
/// takes about 100 of them.
const MAX_TOTAL_BYTES: usize = 1900;
/// Above this, the arguments that a host adds for its root and its console may not fit.
const SAFE_TOTAL_BYTES: usize = 1400;

#[derive(Default)]
pub struct CommandLine {
    /// One argument each, in merge order.
    pub arguments: Vec<String>,
    /// The config that adds the most, which messages name.
    largest_title: Title,
    largest_bytes: usize,
}

impl CommandLine {
    /// `entries` are as the config wrote them, and each may hold several arguments.
    pub fn add(&mut self, title: &Title, entries: &[String]) {
        let arguments: Vec<String> = entries
            .iter()
            .flat_map(|entry| kernel_arguments::split(entry))
            .collect();

        let bytes = length(&arguments);
        if bytes > self.largest_bytes {
            self.largest_title = title.clone();
            self.largest_bytes = bytes;
        }

        self.arguments.extend(arguments);
    }

    /// Refuses a line that could never boot. Returns a warning for one that may not.
    pub fn check_length(&self) -> Result<Option<String>> {
        let total = length(&self.arguments);
        if total <= SAFE_TOTAL_BYTES {
            return Ok(None);
        }

        let finding = format!(
            "{}: spec.kernelArguments: all configs' arguments come to {total} bytes, \
             {} of them here",
            self.largest_title, self.largest_bytes
        );
        let cure = "remove some, or set module options in /etc/modprobe.d";

        if total > MAX_TOTAL_BYTES {
            bail!(
                "{finding}, and the limit is {MAX_TOTAL_BYTES}, \
                 since x86 keeps only 2048 bytes of a command line; {cure}"
            );
        }

        Ok(Some(format!(
            "{finding}, and above {SAFE_TOTAL_BYTES} a node may not boot, \
             since x86 keeps only 2048 bytes with the host's own arguments; {cure}"
        )))
    }
}

/// As [`CommandLine::check_length`], for arguments that are merged already.
pub fn check_command_line(title: &Title, arguments: &[String]) -> Result<Option<String>> {
    let mut line = CommandLine::default();
    line.add(title, arguments);

    line.check_length()
}

/// With a space between each two.
fn length(arguments: &[String]) -> usize {
    arguments.join(" ").len()
}
