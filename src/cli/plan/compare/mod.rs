//! `laminate plan --before`: what one set of files would do to a pool that runs another, with no
//! cluster.
//!
//! `side` renders each set. Both then become a layer over the same base, and the functions that
//! the daemon calls compare those. What only a cluster or the base could tell is said in a note.

mod assumed_base;
mod nodes;
mod packages;
mod side;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::assumed_base::AssumedBase;
use self::side::{Reader, Side};
use super::preview::node_groups::{self, NodesPreview};
use super::preview::{BUILD_REBOOTS, Preview};
use crate::api::image_name::Name;
use crate::api::layered_pool::LayeredPoolSpec;
use crate::api::{names, some_of};
use crate::build::append::Recipe;
use crate::build::render::Renderer;
use crate::cli::changes::Changes;
use crate::cli::image_args::ImageArgs;
use crate::cli::input::{self, ReadArgs};
use crate::cluster::sealing::ClusterKey;
use crate::config::rendered::Kind;
use crate::config::secrets::Patterns;
use crate::image::{Unfit, units};
use crate::plan::diff::{self, Diff, FileDiff, Pair, Snapshot};
use crate::plan::disruption::{self, Rules, Verdict};
use crate::plan::packages::Update;

const NO_CLUSTER: &str = "with no cluster, this takes every node to run the earlier files, and \
    laminate's daemon to update it";
const NO_BASE: &str = "without --base, the base's files, units and users are not known: a file \
    that replaces one of its own shows as added, and enabling or disabling a unit counts as a \
    change";
const BASE_LACKS_BUILDS: &str = "the configs need what the pool's builds add, so --base is not \
    used, and enabling or disabling a unit counts as a change";
const SHARED_FILES_DIR: &str = "both sides read their local files from one directory, so changes \
    to those do not show; give --before-files-dir";

/// The flags of `plan` that are only for a comparison.
#[derive(clap::Args)]
pub struct BeforeArgs {
    /// Compare these files with those of -f, as two whole sets and with no cluster
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "files", conflicts_with = "delete")]
    pub before: Vec<PathBuf>,
    /// The --files-dir of --before. By default, the same place in that tree
    #[arg(long, value_name = "DIR", requires = "before")]
    before_files_dir: Option<PathBuf>,
    /// With --before, fetch remote sources whose URL starts with this
    #[arg(long, value_name = "PREFIX", requires = "before")]
    allow_remote: Vec<String>,
}

pub struct Comparison<'a> {
    pub pool: &'a str,
    pub before: &'a BeforeArgs,
    pub after: &'a [PathBuf],
    pub read: &'a ReadArgs,
    pub base: Option<&'a str>,
    pub node: Option<&'a str>,
    pub images: &'a ImageArgs,
}

/// Both sides as images over one base.
struct Images {
    old: Snapshot,
    new: Snapshot,
    diff: Diff,
    update: Update,
    warnings: Vec<String>,
    /// If that is not the real base.
    assumption: Option<&'static str>,
}

impl Comparison<'_> {
    pub async fn preview(&self) -> Result<Preview> {
        let mut notes = vec![NO_CLUSTER.to_owned()];
        let key = ClusterKey::generate()?;
        let naming_key = key.naming_key();

        let [mut old, mut new] = self.sides(key, &mut notes).await?;
        nodes::share_nodes(&mut old, &mut new);
        if let Some(node) = self.node {
            nodes::narrow(&mut old, self.pool, node, &naming_key)?;
            nodes::narrow(&mut new, self.pool, node, &naming_key)?;
        }

        let rules = Rules::new(&new.spec.disruption)
            .with_context(|| format!("LayeredPool {}", self.pool))?;

        let mut images = self.images(&old, &new).await?;

        let (is_lower_changed, build) = change_beneath(&old, &new);
        let judge = |from: &Snapshot, to: &Snapshot| {
            if build.is_some() {
                Verdict::reboot(BUILD_REBOOTS)
            } else if is_lower_changed {
                Verdict::reboot("the base or its packages change")
            } else {
                disruption::between(from, to, &rules)
            }
        };
        let verdict = judge(&images.old, &images.new);

        let own = match self.node {
            Some(_) => NodesPreview::default(),
            None => nodes::preview(&old, &new, &naming_key, judge)?,
        };
        let has_new_image = is_lower_changed || old.prepared.name != new.prepared.name;
        let has_new_content = self.node.is_none() && old.own.content != new.own.content;
        let changed = has_new_image || has_new_content || own.first.is_some();

        if let Some((node, diff)) = own.first.filter(|_| !has_new_image) {
            notes.push(node_groups::note_on_shown(&node));
            images.diff = diff;
        }
        hide_secrets(&mut images.diff, [&old, &new])?;
        images.warnings.extend(own.warnings);
        images.warnings.extend(new.own.slips());
        notes.extend(new.own.unchecked());

        if images.assumption.is_none() && !new.has_build() {
            let unknown = disruption::unknown_units(&verdict.steps, &images.new);
            images.warnings.extend(unknown);
        }
        notes.extend(images.assumption.map(str::to_owned));
        notes.extend(self.notes(&old, &new));

        let digest_of = |side: &Side| side.base().and_then(|base| base.parse().ok());
        let mut changes = Changes::new(None, None, &[], images.diff);
        changes.update = if is_lower_changed {
            self.update_beneath(&old, &new).await
        } else {
            images.update
        };
        changes.base = Pair::if_different(digest_of(&old), digest_of(&new));
        changes.packages = Pair::if_different(old.stages.packages, new.stages.packages);

        let warnings = [
            new.given.warnings,
            new.prepared.warnings,
            new.stages.warnings,
            images.warnings,
        ];
        let mut preview = Preview {
            changed,
            build,
            notes,
            warnings: warnings.concat(),
            ..Preview::new(self.pool.to_owned(), verdict, changes)
        };
        preview.add_groups(own.groups);
        Ok(preview)
    }

    async fn sides(&self, key: ClusterKey, notes: &mut Vec<String>) -> Result<[Side; 2]> {
        let pool = self.pool;
        let new_dir = self.read.files_dir.as_deref();
        let old_dir = self.before_files_dir();
        if new_dir.is_some() && old_dir.is_none() {
            notes.push(SHARED_FILES_DIR.to_owned());
        }

        let new = input::read(self.after, new_dir, pool)?;
        let old = input::read(&self.before.before, old_dir.as_deref().or(new_dir), pool)?;

        let reader = Reader {
            pool,
            renderer: Renderer::new(self.before.allow_remote.clone()),
            key,
        };
        let old = reader.side(old, &LayeredPoolSpec::default()).await?;
        // The controller puts a deleted LayeredPool back.
        let new = reader.side(new, &old.spec).await?;

        let has_anything =
            |side: &Side| !side.given.configs.is_empty() || self.has_layered_pool(side);
        ensure!(
            has_anything(&old) || has_anything(&new),
            "pool {pool} selects nothing on either side; check the files, and label the \
             MachineConfigs {}: {pool}",
            names::ROLE
        );
        Ok([old, new])
    }

    fn before_files_dir(&self) -> Option<PathBuf> {
        if let Some(given) = &self.before.before_files_dir {
            return Some(given.clone());
        }

        let files_dir = self.read.files_dir.as_deref()?;
        let mut trees = self.before.before.iter().zip(self.after);
        trees.find_map(|(old, new)| counterpart(files_dir, old, new))
    }

    async fn images(&self, old: &Side, new: &Side) -> Result<Images> {
        let Some(base) = self.base else {
            return over_assumed_base(old, new, NO_BASE);
        };

        // A build may add the user or the unit that a config names.
        let has_build = old.has_build() || new.has_build();
        match self.over_base(base, old, new).await {
            Ok(images) if !has_build || has_switched_units(&images, old, new) => Ok(images),
            Err(error) if !has_build || !error.is::<Unfit>() => Err(error),
            _ => over_assumed_base(old, new, BASE_LACKS_BUILDS),
        }
    }

    async fn over_base(&self, base: &str, old: &Side, new: &Side) -> Result<Images> {
        let base: Name = base.parse().context("--base")?;
        let appender = self.images.offline_appender()?;
        let lower = appender.registry.resolve(&base).await.context("--base")?;

        let make = async |side: &Side| {
            let recipe = Recipe {
                lower: &lower,
                base: None,
                architectures: &[],
                rendered: &side.prepared.rendered,
                pool: self.pool,
                rendered_name: &side.prepared.name,
            };
            let assembled = appender.assemble(recipe).await?;
            let platforms = assembled.platforms();
            let snapshot = appender.snapshot_over(Some(assembled.layer), Some(&lower));

            anyhow::Ok((snapshot.await?, platforms, assembled.warnings))
        };
        let (old, from, _) = make(old).await?;
        let (new, to, warnings) = make(new).await?;

        Ok(Images {
            diff: diff::between(&old, &new),
            update: appender.compare(&from, &to).await?,
            old,
            new,
            warnings,
            assumption: None,
        })
    }

    fn has_layered_pool(&self, side: &Side) -> bool {
        side.given.find("LayeredPool", self.pool).is_some()
    }

    fn notes(&self, old: &Side, new: &Side) -> Vec<String> {
        let pool = self.pool;
        let mut notes = Vec::new();

        if !self.has_layered_pool(old) && !self.has_layered_pool(new) {
            notes.push(format!(
                "the files have no LayeredPool {pool}, so only the built-in disruption rules and \
                 secret paths apply"
            ));
        }
        let unselected = new.changed_elsewhere(old);
        if !unselected.is_empty() {
            notes.push(format!(
                "pool {pool} does not select these configs, which change too: {}",
                some_of(&unselected, 5)
            ));
        }
        if old.base() != new.base() {
            let [from, to] = [old, new].map(|side| side.base().unwrap_or("the cluster's"));
            notes.push(format!("the base changes from {from} to {to}"));
        }
        if new.has_build() {
            notes.push("what the pool's container builds add is not known".to_owned());
        }
        if let Some(pin) = new.spec.pinned_revision {
            notes.push(format!(
                "the pool is pinned to revision {pin}, so no node moves"
            ));
        }

        notes
    }
}

/// Where `inner` is in the old tree, if it lies in the new one. `old` and `new` are one path in the
/// two trees, so what is left without their common end are the trees' tops.
fn counterpart(inner: &Path, old: &Path, new: &Path) -> Option<PathBuf> {
    let (mut old, mut new) = (old.canonicalize().ok()?, new.canonicalize().ok()?);
    while old.file_name().is_some() && old.file_name() == new.file_name() {
        old.pop();
        new.pop();
    }

    let found = old.join(inner.canonicalize().ok()?.strip_prefix(new).ok()?);
    found.is_dir().then_some(found)
}

fn over_assumed_base(old: &Side, new: &Side, assumption: &'static str) -> Result<Images> {
    let configs = [&old.prepared.rendered, &new.prepared.rendered];
    let (base, [old, new]) = AssumedBase::beneath(configs)?;

    let mut diff = diff::between(&old, &new);
    base.name_owners(&mut diff);

    Ok(Images {
        old,
        new,
        diff,
        update: Update::of_same_packages(),
        warnings: Vec::new(),
        assumption: Some(assumption),
    })
}

/// Whether the images have every unit that a config enables or disables.
fn has_switched_units(images: &Images, old: &Side, new: &Side) -> bool {
    [(old, &images.old), (new, &images.new)]
        .iter()
        .all(|(side, image)| {
            let mut switched = side.prepared.rendered.enabled.keys();

            switched.all(|unit| units::candidates(unit).iter().any(|path| image.has(path)))
        })
}

/// Whether the image beneath the config layer changes, and the first build that would run.
fn change_beneath(old: &Side, new: &Side) -> (bool, Option<String>) {
    let mut is_changed = old.base() != new.base();

    for (old_stage, stage) in old.stages().into_iter().zip(new.stages()) {
        is_changed |= old.build_inputs(old_stage) != new.build_inputs(stage);

        if is_changed && stage.dockerfile.is_some() {
            return (true, Some(stage.config.clone()));
        }
    }

    (is_changed, None)
}

/// The diff hides what is secret at its own path. A pull request may also move a secret, or name
/// it as one only as it deletes it, so here what either side keeps secret is hidden everywhere.
fn hide_secrets(diff: &mut Diff, sides: [&Side; 2]) -> Result<()> {
    let globs = sides.map(|side| side.spec.secret_paths.clone()).concat();
    let patterns = Patterns::new(&globs)?;

    let mut secrets = BTreeSet::new();
    for side in sides {
        secrets.extend(side.prepared.secrets.values().map(|bytes| &bytes[..]));
    }

    let is_secret = |file: &FileDiff| {
        let entries = sides.map(|side| side.prepared.rendered.entries.get(&file.path));
        let is_copy = entries
            .into_iter()
            .flatten()
            .any(|entry| matches!(&entry.kind, Kind::File(bytes) if secrets.contains(&bytes[..])));

        is_copy || patterns.matches(&file.path)
    };

    for file in &mut diff.files {
        if (file.diff.is_some() || file.summary.is_some()) && is_secret(file) {
            file.diff = None;
            file.summary = Some("secret contents, not shown".to_owned());
        }
    }
    Ok(())
}
