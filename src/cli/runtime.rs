//! The edge of the process: logging, the async runtime, and the one place that prints an error.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::output;

/// The roles wait far more than they compute, and each thread costs an idle daemon memory.
const WORKER_THREADS: usize = 2;

pub fn run(is_role: bool, command: impl Future<Output = Result<ExitCode>>) -> ExitCode {
    start_logging(is_role);
    let outcome = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKER_THREADS)
        .enable_all()
        .build()
        .map_err(anyhow::Error::from)
        .and_then(|runtime| {
            let outcome = runtime.block_on(Box::pin(command));
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Ok(code) => code,
        Err(error) if error.is::<output::ReaderGone>() => ExitCode::SUCCESS,
        Err(error) if is_role => {
            tracing::error!("{}", crate::api::describe(&error));
            ExitCode::FAILURE
        }
        Err(error) => {
            output::error(&crate::api::describe(&error));
            ExitCode::FAILURE
        }
    }
}

/// Roles log JSON unless a person is watching. `LAMINATE_LOG` sets the level.
fn start_logging(is_role: bool) {
    let for_roles = Targets::new()
        .with_default(LevelFilter::WARN)
        .with_target("laminate", LevelFilter::INFO);
    let asked = std::env::var("LAMINATE_LOG")
        .ok()
        .and_then(|levels| levels.parse().ok());
    let filter: Targets = asked.unwrap_or(if is_role { for_roles } else { Targets::new() });
    let logs = tracing_subscriber::fmt()
        .with_max_level(LevelFilter::TRACE)
        .with_writer(std::io::stderr);
    if std::io::stderr().is_terminal() {
        logs.finish().with(filter).init();
    } else {
        logs.json()
            .flatten_event(true)
            .with_span_list(false)
            .finish()
            .with(filter)
            .init();
    }
}
