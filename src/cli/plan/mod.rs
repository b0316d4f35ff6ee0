//! `laminate plan`: what a change would do to each pool and node.
//!
//! `proposed` lays the user's files over the cluster's objects, and `previewer` works out what
//! becomes of each pool that they touch. With `--before` there is no cluster, and `compare` does
//! both. Either way the result is a `preview`.

mod apply;
mod compare;
mod node_configs;
mod preview;
mod previewer;
mod proposed;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};

use self::compare::{BeforeArgs, Comparison};
use self::preview::{Preview, markdown};
use self::previewer::Previewer;
use self::proposed::Proposed;
use super::image_args::ImageArgs;
use super::input::ReadArgs;
use super::output::{self, Format};
use super::pools::PoolArg;
use crate::build::builder::Builder;
use crate::build::catalog::{Catalog, Kinds};
use crate::build::workspace::Workspace;
use crate::cluster::sealing::ClusterKey;
use crate::cluster::{Cluster, ClusterArgs, mco};
use crate::plan::mode;

/// Show what a change would do to every pool and node. Writes nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  laminate plan worker -f chrony.yaml\n  \
    laminate plan worker --delete 50-motd --detailed-exitcode\n  \
    laminate plan worker --base registry.example.com/os/coreos:next\n  \
    laminate plan worker --before main/configs -f configs -o markdown")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// Configs to add or replace. A NodeConfig, LayeredPool, pool or custom BuildConfig among
    /// them counts too
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// A MachineConfig to delete
    #[arg(long, value_name = "NAME")]
    delete: Vec<String>,
    /// Show what would happen to this node of POOL, with its own content
    #[arg(long, value_name = "NODE")]
    node: Option<String>,
    /// A base for POOL. With --before, the base that both sides stand on
    #[arg(long, value_name = "REF")]
    base: Option<String>,
    /// Exit with 2 if anything would change, 0 if nothing would, and 1 on an error
    #[arg(long)]
    detailed_exitcode: bool,
    #[command(flatten)]
    read: ReadArgs,
    #[command(flatten)]
    before: BeforeArgs,
    /// Print for scripts, or for a pull request
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<PlanFormat>,
    #[command(flatten)]
    images: ImageArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PlanFormat {
    Json,
    Yaml,
    Markdown,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let (previews, warnings) = if args.before.before.is_empty() {
        against_cluster(&args, cluster).await?
    } else {
        let preview = args.comparison().preview().await?;
        let warnings = preview.warnings.clone();
        (vec![preview], warnings)
    };
    args.read.warn(&warnings)?;

    match args.output {
        Some(PlanFormat::Json) => output::print_encoded(&Format::Json.encode(&previews)?)?,
        Some(PlanFormat::Yaml) => output::print_encoded(&Format::Yaml.encode(&previews)?)?,
        Some(PlanFormat::Markdown) => output::print(&markdown::report(&previews, &warnings))?,
        None => {
            let texts: Vec<String> = previews.iter().map(Preview::for_people).collect();
            output::print(&texts.join("\n"))?;
        }
    }

    if args.detailed_exitcode && previews.iter().any(|preview| preview.changed) {
        return Ok(ExitCode::from(2));
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn comparison(&self) -> Comparison<'_> {
        Comparison {
            pool: &self.pool.pool,
            before: &self.before,
            after: &self.files,
            read: &self.read,
            base: self.base.as_deref(),
            node: self.node.as_deref(),
            images: &self.images,
        }
    }
}

/// A preview of each pool that the files touch, and all warnings.
async fn against_cluster(
    args: &Args,
    cluster: &ClusterArgs,
) -> Result<(Vec<Preview>, Vec<String>)> {
    let name = &args.pool.pool;
    let given = args.read.read(&args.files, name)?;
    let has_object = !given.configs.is_empty() || !given.others.is_empty();
    ensure!(
        args.files.is_empty() || has_object,
        "the files hold no object"
    );

    let cluster = match given.find("MachineConfigPool", name) {
        Some(_) => cluster.connect().await?,
        None => args.pool.open(cluster).await?.cluster,
    };
    let (proposed, previewer) = tokio::try_join!(
        Proposed::read(args, &cluster, given),
        previewer(args, &cluster)
    )?;

    let mut previews = Vec::new();
    let mut warnings = proposed.warnings();
    for pool in proposed.previewed_pools() {
        let preview = proposed.preview(&previewer, pool).await?;
        warnings.extend_from_slice(&preview.warnings);
        previews.push(preview);
    }

    Ok((previews, warnings))
}

async fn previewer(args: &Args, cluster: &Cluster) -> Result<Previewer> {
    let catalog = async { Catalog::start(Kinds::detect(cluster).await?, Arc::new(|_| {})).await };
    let (settings, appender, key, catalog) = tokio::try_join!(
        cluster.settings(),
        args.images.appender(cluster),
        ClusterKey::read(cluster),
        catalog
    )?;

    Ok(Previewer {
        key: key.map_or_else(ClusterKey::generate, Ok)?,
        mode: mode::choose(settings.mode, &mco::look(cluster).await),
        builder: Builder::previewing(Workspace {
            catalog,
            appender,
            settings,
        }),
    })
}
