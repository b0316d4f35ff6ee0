//! Progress of long downloads and copies, on standard error.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::sync::{Arc, Mutex};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::output;
use crate::api::lock;
use crate::registry::Progress;

/// Anything smaller is over before it could be read of.
const WORTH_SHOWING: u64 = 4 << 20;
/// Without a terminal, a line for each part of this many.
const STEPS: u64 = 4;

pub fn progress() -> Progress {
    let (is_terminal, all) = (std::io::stderr().is_terminal(), MultiProgress::new());
    let bars: Mutex<HashMap<String, ProgressBar>> = Mutex::default();
    Arc::new(move |what, done, total| {
        if total < WORTH_SHOWING {
            return;
        }
        let mut bars = lock(&bars);
        let bar = bars.entry(what.to_owned()).or_insert_with(|| {
            let style = ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}");
            let bar = if is_terminal {
                all.add(ProgressBar::new(total))
            } else {
                ProgressBar::hidden()
            };
            bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
                .with_message(what.to_owned())
        });
        if !is_terminal && (done == 0 || done * STEPS / total > bar.position() * STEPS / total) {
            output::progress(&format!("{what}: {} of {} MiB", done >> 20, total >> 20));
        }
        bar.set_position(done);
        if done == total {
            bar.finish_and_clear();
        }
    })
}
