//! `laminate resume`

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args, _: &crate::cluster::ClusterArgs) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("`resume` is not implemented")
}
