//! `laminate uninstall`

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args, _: &crate::cluster::ClusterArgs) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("`uninstall` is not implemented")
}
