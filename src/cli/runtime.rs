//! The edge of the process: logging, the async runtime, and the one place that prints an error.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use tracing_subscriber::EnvFilter;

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
    let default = if is_role { "warn,laminate=info" } else { "off" };
    let filter = EnvFilter::try_from_env("LAMINATE_LOG").unwrap_or_else(|_| EnvFilter::new(default));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    if std::io::stderr().is_terminal() {
        logs.init();
    } else {
        logs.json().flatten_event(true).with_span_list(false).init();
    }
}
