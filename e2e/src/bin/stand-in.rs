//! Runs as a lab node's `ostree` or `systemctl`, by the name that it is called under.

use std::process::ExitCode;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().collect();
    match laminate_e2e::node::stand_in::run(
        args[0].rsplit('/').next().unwrap_or_default(),
        &args[1..],
    ) {
        Ok(output) => {
            println!("{output}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
