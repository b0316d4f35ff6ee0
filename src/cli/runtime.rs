//! The edge of the process: logging, the async runtime, and the one place that prints an error.
//!
//! A role (controller, daemon or API server) logs. Any other command writes through `output`.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::output;
use crate::api::describe;
use crate::config::Errors;

/// The roles wait far more than they compute, and each thread costs an idle daemon memory.
const WORKER_THREADS: usize = 2;

pub fn run(is_role: bool, command: impl Future<Output = Result<ExitCode>>) -> ExitCode {
    start_logging(is_role);

    match block_on(command) {
        Ok(code) => code,
        Err(error) if error.is::<output::ReaderGone>() => ExitCode::SUCCESS,
        Err(error) if is_role => {
            tracing::error!("{}", describe(&error));
            ExitCode::FAILURE
        }
        Err(error) => {
            print_error(&error);
            ExitCode::FAILURE
        }
    }
}

fn print_error(error: &anyhow::Error) {
    let Some(errors) = error.downcast_ref::<Errors>() else {
        output::error(&describe(error));
        return;
    };

    for message in errors.messages() {
        output::error(message);
    }
    if errors.is_full() {
        output::progress("there may be more; mend these first");
    }
}

fn block_on(command: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKER_THREADS)
        .enable_all()
        .build()?;

    let outcome = runtime.block_on(Box::pin(command));
    runtime.shutdown_background();
    outcome
}

/// Logs are JSON unless a person is watching.
fn start_logging(is_role: bool) {
    let filter = log_filter(is_role);
    let logs = tracing_subscriber::fmt()
        .with_max_level(LevelFilter::TRACE)
        .with_writer(std::io::stderr);

    if std::io::stderr().is_terminal() {
        logs.finish().with(filter).init();
    } else {
        let json = logs.json().flatten_event(true).with_span_list(false);
        json.finish().with(filter).init();
    }
}

/// Only roles log, unless `LAMINATE_LOG` sets the levels.
fn log_filter(is_role: bool) -> Targets {
    if let Ok(levels) = std::env::var("LAMINATE_LOG")
        && let Ok(asked) = levels.parse()
    {
        return asked;
    }
    if !is_role {
        return Targets::new();
    }

    Targets::new()
        .with_default(LevelFilter::WARN)
        .with_target("laminate", LevelFilter::INFO)
}
