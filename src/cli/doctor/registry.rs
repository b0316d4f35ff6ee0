//! What `laminate doctor` finds about the registry: its logins, and each repository by name.

use anyhow::Result;
use kube::ResourceExt;

use super::Finding;
use crate::api::describe;
use crate::api::settings::Settings;
use crate::cli::pools::{self, Pool};
use crate::cluster::Cluster;
use crate::install::checks;
use crate::install::repositories::{Repositories, SHARED};
use crate::plan::mode::NodeUpdater;

const CHECK: &str = "registry";

/// For the named pools, or else for those that are layered.
pub(super) async fn findings(
    cluster: &Cluster,
    settings: &Settings,
    named: &[String],
) -> Result<Vec<Finding>> {
    if checks::is_trial_registry(cluster, settings).await? {
        return Ok(Vec::new());
    }

    let repositories = match Repositories::new(cluster, settings).await {
        Ok(repositories) => repositories,
        Err(error) => return Ok(vec![Finding::new(CHECK, Err(error))]),
    };
    let mut findings = vec![Finding::new(CHECK, repositories.check_settings().await)];
    if !findings[0].ok {
        return Ok(findings);
    }

    for (name, loss) in SHARED {
        if let Err(error) = repositories.check_push(name).await {
            let message = format!("{loss}: {}", describe(&error));
            findings.push(Finding::warning(&format!("repository {name}"), message));
        }
    }

    for object in pools::all(cluster).await.unwrap_or_default() {
        if named.contains(&object.name_any()) || (named.is_empty() && object.is_layered()) {
            findings.push(of_pool(&repositories, settings, &Pool::new(cluster, object)).await);
        }
    }
    Ok(findings)
}

async fn of_pool(repositories: &Repositories<'_>, settings: &Settings, pool: &Pool) -> Finding {
    let check = format!("repositories of {}", pool.name);

    // The pool's own finding says if these cannot be read.
    let layered = pool.settings().await.ok().flatten();
    let status = layered
        .and_then(|layered| layered.status)
        .unwrap_or_default();

    if let Err(error) = repositories
        .check_pool(&pool.name, status.image.as_ref())
        .await
    {
        return Finding::new(&check, Err(error));
    }

    // The MCO pulls with other logins, which the controller tries.
    let Some(image) = status
        .image
        .filter(|_| status.mode != NodeUpdater::Mco.mode())
    else {
        return Finding::new(&check, Ok("they accept a push".to_owned()));
    };

    match repositories.check_pull(&image).await {
        Ok(()) => Finding::new(
            &check,
            Ok("they accept a push, and nodes may pull".to_owned()),
        ),
        Err(error) if settings.registry.pull_secret.is_none() => {
            Finding::warning(&check, describe(&error))
        }
        Err(error) => Finding::new(&check, Err(error)),
    }
}
