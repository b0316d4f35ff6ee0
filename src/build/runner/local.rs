//! buildah as a child of the controller, for a controller that runs outside a pod.
//!
//! Each run has a temporary directory for its files and its log. A restarted controller starts it
//! again.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};
use tempfile::TempDir;
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;

use super::verdict::{self, Progress};
use super::work::{Places, Ulimits, Work, contents};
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
        // It holds the registry's login, and the build's Secrets.
        let directory = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        write_inputs(work, directory.path()).await?;

        let at = |name: &str| directory.path().join(name).display().to_string();
        let places = Places {
            files: &at("files"),
            context: &at("context"),
            auth_file: Some(&at("auth.json")),
            volumes: &at("volumes"),
            digest_file: &at("digest"),
        };

        let most = |resource| getrlimit(resource).maximum.unwrap_or(1 << 20);
        let limits = Ulimits {
            files: most(Resource::Nofile),
            processes: most(Resource::Nproc),
        };
        let build = self.buildah(
            work,
            directory.path(),
            work.build_arguments(&places, limits),
        )?;
        let push = self.buildah(work, directory.path(), work.push_arguments(&places))?;

        let deadline = Duration::from_secs(work.deadline_seconds());
        let run = tokio::time::timeout(
            deadline,
            build_and_push(build, push, directory.path().to_owned()),
        );

        let progress = Arc::new(Mutex::new(Progress::Running));
        let outcome = Arc::clone(&progress);
        let task = tokio::spawn(async move {
            let ended = match run.await {
                Ok(Ok(ended)) => ended,
                Ok(Err(error)) => Progress::Failed("GenericBuildFailed", describe(&error)),
                Err(_) => verdict::out_of_time(),
            };
            *lock(&outcome) = ended;
        });

        Ok(Run {
            _task: AbortOnDropHandle::new(task),
            progress,
            directory,
        })
    }

    fn buildah(&self, work: &Work<'_>, directory: &Path, args: Vec<String>) -> Result<Command> {
        let log = File::options()
            .create(true)
            .append(true)
            .open(directory.join("log"))?;
        let mut command = Command::new("buildah");

        command.arg("--root").arg(self.storage.join("root"));
        command.arg("--runroot").arg(self.storage.join("run"));
        command.arg("--storage-driver=overlay").args(args);

        command.envs(&work.settings.proxy);
        command.env(
            "CONTAINERS_REGISTRIES_CONF",
            directory.join("files/registries.conf"),
        );

        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        command.kill_on_drop(true);

        Ok(command)
    }
}

async fn write_inputs(work: &Work<'_>, directory: &Path) -> Result<()> {
    fs::write(
        directory.join("auth.json"),
        work.access.credentials.to_json(),
    )?;

    let files = directory.join("files");
    fs::create_dir(&files)?;
    for (name, text) in work.files() {
        fs::write(files.join(name), text)?;
    }

    let context = directory.join("context");
    fs::create_dir(&context)?;
    for (path, file) in work.context().await? {
        let path = context.join(path);
        fs::create_dir_all(path.parent().unwrap_or(&context))?;

        // As a kubelet would write it, whatever the umask.
        fs::write(&path, file.bytes)?;
        fs::set_permissions(&path, Permissions::from_mode(0o644))?;
    }

    for (index, volume) in work.build.spec.volumes().iter().enumerate() {
        let mounted = directory.join(format!("volumes/{index}"));
        fs::create_dir_all(&mounted)?;

        for (name, bytes) in contents(work.cluster, volume).await? {
            fs::write(mounted.join(name), bytes)?;
        }
    }

    Ok(())
}

async fn build_and_push(
    mut build: Command,
    mut push: Command,
    directory: PathBuf,
) -> Result<Progress> {
    let built = build
        .status()
        .await
        .context("starting buildah; install it, or set builds.runner to Job")?;
    if !built.success() {
        return Ok(verdict::of_build_step(&read_log(&directory.join("log"))));
    }

    if !push.status().await?.success() {
        return Ok(verdict::refused_push());
    }

    let digest = fs::read_to_string(directory.join("digest"))?;
    Ok(Progress::Pushed(digest.trim().to_owned()))
}

fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
