//! `laminate packages`: what is installed in a revision or in any image, as a list or an SBOM.
//!
//! `find` has `--find`, which asks the same of every image that a node runs.

mod find;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::completions;
use super::image_args::ImageArgs;
use super::output::{self, OutputArgs};
use super::pools::Pool;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::build::append::Appender;
use crate::build::append::inventory::Platforms;
use crate::cluster::ClusterArgs;
use crate::image::manifest::Image;
use crate::image::packages::{Package, spdx};

const HEADER: [&str; 3] = ["NAME", "VERSION", "ARCH"];

const EXAMPLES: &str = "\
Examples:
  laminate packages worker                  The revision that the pool is on
  laminate packages worker 7 -o spdx        An SBOM of revision 7
  laminate packages --image quay.io/fedora/fedora-coreos:stable
  laminate packages --find 'openssl*'       Which nodes run which version";

/// List the packages of a revision or an image, or find one on the nodes
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A MachineConfigPool
    #[arg(required_unless_present_any = ["image", "find"], add = completions::pools())]
    pool: Option<String>,
    /// Without it, the one that the pool is on or is moving to
    revision: Option<u64>,
    /// List this image instead. Needs no cluster
    #[arg(long, value_name = "REF", conflicts_with_all = ["pool", "find"])]
    image: Option<String>,
    /// Show the versions of this package that nodes run, in POOL or in every pool. May be a glob
    #[arg(long, value_name = "NAME", conflicts_with_all = ["revision", "arch"])]
    find: Option<String>,
    /// Which of an image's architectures, such as arm64 [default: this machine's, or the first]
    #[arg(long)]
    arch: Option<String>,
    /// Print for scripts instead of people
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    images: ImageArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Json,
    Yaml,
    /// An SBOM, in the JSON of SPDX 2.3
    Spdx,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    match (&args.find, &args.image, &args.pool) {
        (Some(_), ..) if args.output == Some(Format::Spdx) => {
            bail!("-o spdx describes one image, and --find many; use -o json")
        }
        (Some(name), ..) => find::run(&args, name, &cluster.connect().await?).await?,
        (None, Some(image), _) => list_image(&args, image).await?,
        (None, None, Some(pool)) => list_revision(&args, pool, cluster).await?,
        (None, None, None) => bail!("give a pool, --image or --find"),
    }

    Ok(ExitCode::SUCCESS)
}

async fn list_image(args: &Args, image: &str) -> Result<()> {
    let name: Name = image.parse().context("--image")?;
    let appender = args.images.offline_appender()?;

    let image = appender.registry.resolve(&name).await.context("--image")?;
    list(args, &appender, &image).await
}

async fn list_revision(args: &Args, pool: &str, cluster: &ClusterArgs) -> Result<()> {
    let pool = Pool::open(cluster.connect().await?, pool).await?;
    let (history, appender) =
        tokio::try_join!(pool.history(), args.images.appender(&pool.cluster))?;

    let revision = match args.revision {
        Some(number) => history.get(&pool.name, number)?,
        None => history.target().with_context(|| pool.has_no_revision())?,
    };
    list(args, &appender, revision.image()).await
}

async fn list(args: &Args, appender: &Appender, reference: &ImageRef) -> Result<()> {
    let platforms = appender.platforms(reference).await?;
    let image = choose(&platforms, args.arch.as_deref())?;

    let installed = appender.installed(&platforms, image).await;
    let installed =
        installed.with_context(|| format!("the packages of {reference} are unknown"))?;

    if args.output == Some(Format::Spdx) {
        let document = spdx::document(reference.repository(), image, &installed)?;
        return output::print_encoded(&output::Format::Json.encode(&document)?);
    }

    let packages = &installed.packages;
    let entries: Vec<Value> = packages.iter().map(entry).collect();
    let table = || output::table(&HEADER, packages.iter().map(row).collect());
    args.reporting().report(&entries, table)
}

fn choose<'a>(platforms: &'a Platforms, architecture: Option<&str>) -> Result<&'a Image> {
    let Some(architecture) = architecture else {
        return platforms.usual();
    };

    platforms.of_architecture(architecture).with_context(|| {
        let offered = platforms.architectures().join(", ");
        format!("--arch: the image has no {architecture:?}; it has {offered}")
    })
}

fn entry(package: &Package) -> Value {
    json!({"name": package.name, "version": package.version, "arch": package.arch})
}

fn row(package: &Package) -> Vec<String> {
    vec![
        package.name.clone(),
        package.version.clone(),
        package.arch.clone(),
    ]
}

impl Args {
    /// For the formats that all commands have.
    fn reporting(&self) -> OutputArgs {
        let output = self.output.map(|format| match format {
            Format::Json | Format::Spdx => output::Format::Json,
            Format::Yaml => output::Format::Yaml,
        });

        OutputArgs { output }
    }
}
