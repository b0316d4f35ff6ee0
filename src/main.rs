//! The `laminate` binary. All of it is in the library, starting at `cli`.

use std::process::ExitCode;

fn main() -> ExitCode {
    laminate::run()
}
