//! `laminate build`

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::input::OfflineArgs;
use super::output::{self, OutputArgs};
use super::transfers;
use crate::api::image_name::Name;
use crate::build::append::cache::CacheArgs;
use crate::build::append::{Appender, Recipe};
use crate::config::Rendering;
use crate::config::secrets::{self, Patterns};
use crate::image::bootable::NO_KERNEL;
use crate::registry::Registry;
use crate::registry::access::{Access, AccessArgs};

/// Append MachineConfigs to a base image and push the result, with no cluster
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  laminate build configs/ --base registry.example.com/os/coreos:stable --tag registry.example.com/os/worker:new"
)]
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
    cache: CacheArgs,
    #[command(flatten)]
    access: AccessArgs,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let base: Name = args.base.parse().context("--base")?;
    let tag: Name = args.tag.parse().context("--tag")?;
    ensure!(
        !tag.is_pinned(),
        "--tag: {tag} names a digest, which only the build can tell; give a tag"
    );
    let extra = Patterns::new(&args.secret_path).context("--secret-path")?;
    let mut access = Access::default();
    args.access.add_to(&mut access)?;
    let appender = Appender::new(
        Registry::new(access, transfers::progress()),
        args.cache.open(),
    );

    // The base is looked up while the files are read.
    let registry = appender.registry.clone();
    let lower = tokio::spawn(async move { registry.resolve(&base).await });
    let Rendering {
        mut rendered,
        mut warnings,
        ..
    } = args.input.render().await?;
    for secret in secrets::leave_out(&mut rendered, &extra)? {
        warnings.push(format!(
            "{secret} is secret and was left out of the image; only a cluster delivers secrets"
        ));
    }
    if !rendered.extensions.is_empty() || rendered.kernel_type.is_some() {
        warnings.push(
            "extensions and kernelType need a container build, and were not applied; put them in the base".to_owned(),
        );
    }
    if let Some(url) = &rendered.os_image_url {
        warnings.push(format!(
            "osImageURL names {url}, and --base is used instead"
        ));
    }
    let (pool, lower) = (args.input.pool(), lower.await?.context("--base")?);
    let name = rendered.name(pool);
    let assembled = appender
        .assemble(Recipe {
            lower: &lower,
            base: None,
            architectures: &[],
            rendered: &rendered,
            pool,
            rendered_name: &name,
        })
        .await?;
    warnings.extend_from_slice(&assembled.warnings);
    if !assembled.is_bootable {
        warnings.push(format!("--base: {NO_KERNEL}"));
    }
    warnings.iter().for_each(|warning| output::warning(warning));
    appender.push(&assembled, &tag).await?;

    let image = tag.pinned(&assembled.top.blob.digest)?;
    let result =
        json!({"image": image, "base": lower, "renderedConfig": name, "warnings": warnings});
    args.output.report(&result, || format!("{image}\n"))?;
    Ok(ExitCode::SUCCESS)
}
