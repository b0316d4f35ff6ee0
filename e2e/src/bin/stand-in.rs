//! Runs as a lab node's `ostree` or `systemctl`, by the name that it is called under.
//!
//! What each does is in `laminate_e2e::node::stand_in`.

use std::process::ExitCode;

use laminate_e2e::node::stand_in;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().collect();
    let program = args[0].rsplit('/').next().unwrap_or_default();

    match stand_in::run(program, &args[1..]) {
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
