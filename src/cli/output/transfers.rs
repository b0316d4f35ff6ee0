//! Progress of long downloads and copies, on standard error.
//!
//! A terminal gets a bar for each, and a log gets a few lines.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::sync::{Arc, Mutex};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::controls::without_controls;
use crate::api::lock;
use crate::cli::output;
use crate::registry::Progress;

const MIB: u64 = 1 << 20;
/// Anything smaller is over before it could be read of.
const WORTH_SHOWING: u64 = 4 * MIB;
/// Without a terminal, a line for each part of this many.
const STEPS: u64 = 4;

struct Transfers {
    is_terminal: bool,
    display: MultiProgress,
    /// By what is transferred. Without a terminal they are hidden, and only keep the position.
    bars: Mutex<HashMap<String, ProgressBar>>,
}

pub fn progress() -> Progress {
    let transfers = Transfers {
        is_terminal: std::io::stderr().is_terminal(),
        display: MultiProgress::new(),
        bars: Mutex::default(),
    };

    Arc::new(move |what, done, total| transfers.update(what, done, total))
}

impl Transfers {
    fn update(&self, what: &str, done: u64, total: u64) {
        if total < WORTH_SHOWING {
            return;
        }

        let mut bars = lock(&self.bars);
        let bar = bars
            .entry(what.to_owned())
            .or_insert_with(|| self.new_bar(what, total));

        let step_of = |bytes: u64| bytes * STEPS / total;
        let is_new_step = done == 0 || step_of(done) > step_of(bar.position());
        if is_new_step && !self.is_terminal {
            output::progress(&format!("{what}: {} of {} MiB", done / MIB, total / MIB));
        }

        bar.set_position(done);
        if done == total {
            bar.finish_and_clear();
        }
    }

    fn new_bar(&self, what: &str, total: u64) -> ProgressBar {
        if !self.is_terminal {
            return ProgressBar::hidden();
        }

        let style = ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        // A bar draws itself, and does not pass through `output`.
        let message = without_controls(&output::one_line(what));

        let bar = self.display.add(ProgressBar::new(total));
        bar.with_style(style).with_message(message)
    }
}
