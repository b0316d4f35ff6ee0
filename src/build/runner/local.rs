//! buildah as a child of the controller, for a controller that runs outside a pod.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};
use tempfile::TempDir;
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;

use super::{Places, Progress, Work, contents, verdict};
use crate::api::{describe, lock};

pub struct Local {
    storage: PathBuf,
    runs: Mutex<HashMap<String, Run>>,
}

/// Dropping it kills buildah.
struct Run {
    _task: AbortOnDropHandle<()>,
    progress: Arc<Mutex<Progress>>,
    directory: TempDir,
}

impl Local {
    pub fn new(storage: PathBuf) -> Self {
        Self {
            storage,
            runs: Mutex::default(),
        }
    }

    pub async fn poll(&self, work: &Work<'_>) -> Result<(Progress, String)> {
        if !lock(&self.runs).contains_key(&work.name()) {
            let run = self.start(work).await?;
            lock(&self.runs).insert(work.name(), run);
        }
        let runs = lock(&self.runs);
        let run = runs.get(&work.name()).context("the build is gone")?;
        let progress = lock(&run.progress).clone();
        Ok((progress, read_log(&run.directory.path().join("log"))))
    }

    pub fn remove(&self, work: &Work<'_>) {
        lock(&self.runs).remove(&work.name());
    }

    async fn start(&self, work: &Work<'_>) -> Result<Run> {
        let directory = tempfile::Builder::new()
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let at = |name: &str| directory.path().join(name).display().to_string();
        let write = |path: String, bytes: &[u8]| {
            fs::create_dir_all(crate::config::paths::split(&path).0)
                .and_then(|()| fs::write(&path, bytes))
        };
        work.files()
            .iter()
            .try_for_each(|(name, text)| write(at(&format!("context/{name}")), text.as_bytes()))?;
        write(
            at("auth.json"),
            work.access.credentials.to_json().as_bytes(),
        )?;
        for (index, volume) in work.build.volumes().iter().enumerate() {
            fs::create_dir_all(at(&format!("volumes/{index}")))?;
            contents(work.cluster, volume)
                .await?
                .iter()
                .try_for_each(|(name, bytes)| {
                    write(at(&format!("volumes/{index}/{name}")), bytes)
                })?;
        }
        let (log_path, digest_file) = (PathBuf::from(at("log")), at("digest"));
        let places = Places {
            context: &at("context"),
            auth_file: Some(&at("auth.json")),
            volumes: &at("volumes"),
            digest_file: &digest_file,
        };
        let limits = [Resource::Nofile, Resource::Nproc]
            .map(|resource| getrlimit(resource).maximum.unwrap_or(1 << 20));
        let log = File::options().create(true).append(true).open(&log_path)?;
        let buildah = |args: Vec<String>| {
            let mut command = Command::new("buildah");
            command
                .arg("--root")
                .arg(self.storage.join("root"))
                .arg("--runroot")
                .arg(self.storage.join("run"))
                .arg("--storage-driver=overlay");
            command
                .args(args)
                .envs(&work.settings.proxy)
                .env("CONTAINERS_REGISTRIES_CONF", at("context/registries.conf"));
            command
                .stdin(Stdio::null())
                .stdout(log.try_clone()?)
                .stderr(log.try_clone()?)
                .kill_on_drop(true);
            std::io::Result::Ok(command)
        };
        let [build, push] = work.commands(&places, limits).map(buildah);
        let (mut build, mut push) = (build?, push?);
        let run = async move {
            if !build
                .status()
                .await
                .context("starting buildah; install it, or set builds.runner to Job")?
                .success()
            {
                return Ok(verdict::of_build_step(&read_log(&log_path)));
            } else if !push.status().await?.success() {
                return Ok(verdict::refused_push());
            }
            Ok(Progress::Pushed(
                fs::read_to_string(digest_file)?.trim().to_owned(),
            ))
        };
        let own_deadline = work.build.spec()["completionDeadlineSeconds"]
            .as_u64()
            .map(Duration::from_secs);
        let (deadline, progress) = (
            own_deadline.unwrap_or(work.settings.builds.deadline.duration()),
            Arc::new(Mutex::new(Progress::Running)),
        );
        let outcome = Arc::clone(&progress);
        let task = tokio::spawn(async move {
            let ended: Result<Progress> = tokio::time::timeout(deadline, run)
                .await
                .unwrap_or_else(|_| Ok(verdict::out_of_time()));
            *lock(&outcome) = ended
                .unwrap_or_else(|error| Progress::Failed("GenericBuildFailed", describe(&error)));
        });
        Ok(Run {
            _task: AbortOnDropHandle::new(task),
            progress,
            directory,
        })
    }
}

fn read_log(path: &std::path::Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
