//! `laminate build`: the controller's config layer, made from files and pushed, with no cluster.
//!
//! What only a cluster can do (secrets and container builds) is left out, with a warning.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::image_args::ImageArgs;
use super::input::offline::OfflineArgs;
use super::output::OutputArgs;
use crate::api::image_name::Name;
use crate::build::append::Recipe;
use crate::config::rendered::Rendered;
use crate::config::secrets::{self, Patterns};
use crate::image::bootable::NO_KERNEL;

const EXAMPLES: &str = "\
Example:
  laminate build configs/ --base registry.example.com/os/coreos:stable \
  --tag registry.example.com/os/worker:new";

/// Append MachineConfigs to a base image and push the result, with no cluster
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    input: OfflineArgs,
    /// The image to build on
    #[arg(long, value_name = "REF")]
    base: String,
    /// Where to push
    #[arg(long, value_name = "REF")]
    tag: String,
    /// Leave out files that match this glob, besides known credential files
    #[arg(long, value_name = "GLOB")]
    secret_path: Vec<String>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    images: ImageArgs,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let base: Name = args.base.parse().context("--base")?;
    let tag: Name = args.tag.parse().context("--tag")?;
    ensure!(
        !tag.is_pinned(),
        "--tag: {tag} names a digest, which only the build can tell; give a tag"
    );
    let secret_paths = Patterns::new(&args.secret_path).context("--secret-path")?;
    let appender = args.images.offline_appender()?;

    // The base is looked up while the files are read.
    let registry = appender.registry.clone();
    let lookup = tokio::spawn(async move { registry.resolve(&base).await });
    let rendering = args.input.render().await?;

    let mut rendered = rendering.rendered;
    let mut warnings = rendering.warnings;
    for secret in secrets::leave_out(&mut rendered, &secret_paths)? {
        warnings.push(format!(
            "{secret} is secret and was left out of the image; only a cluster delivers secrets"
        ));
    }
    warnings.extend(unapplied_fields(&rendered));

    let lower = lookup.await?.context("--base")?;
    let pool = args.input.pool();
    let name = rendered.name(pool);
    let recipe = Recipe {
        lower: &lower,
        base: None,
        architectures: &[],
        rendered: &rendered,
        pool,
        rendered_name: &name,
    };
    let assembled = appender.assemble(recipe).await?;

    warnings.extend_from_slice(&assembled.warnings);
    if !assembled.is_bootable {
        warnings.push(format!("--base: {NO_KERNEL}"));
    }
    args.input.read.warn(&warnings)?;

    appender.push(&assembled, &tag).await?;

    let image = tag.pinned(&assembled.top.blob.digest)?;
    let report = json!({
        "image": image,
        "base": lower,
        "renderedConfig": name,
        "warnings": warnings,
    });
    args.output.report(&report, || format!("{image}\n"))?;
    Ok(ExitCode::SUCCESS)
}

/// A warning for each field that a config layer cannot carry.
fn unapplied_fields(rendered: &Rendered) -> Vec<String> {
    let mut warnings = Vec::new();

    if !rendered.extensions.is_empty() || rendered.kernel_type.is_some() {
        let warning = "extensions and kernelType need a container build, and were not applied; \
                       put them in the base";
        warnings.push(warning.to_owned());
    }
    if let Some(url) = &rendered.os_image_url {
        warnings.push(format!(
            "osImageURL names {url}, and --base is used instead"
        ));
    }
    warnings
}
