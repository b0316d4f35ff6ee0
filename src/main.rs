use std::process::ExitCode;

fn main() -> ExitCode {
    laminate::run()
}
