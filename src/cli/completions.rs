//! `laminate completions`

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("`completions` is not implemented")
}

/// Completes a pool's name: `#[arg(add = completions::pools())]`.
pub fn pools() -> clap_complete::ArgValueCandidates {
    clap_complete::ArgValueCandidates::new(Vec::new)
}
