//! Reads files, directories and standard input, and has the flags of every command that does so.
//!
//! `config::files` finds the configs in them. `plan` lays those over the cluster's. The commands
//! that have no cluster get them through `offline`.

mod files_dir;
pub mod node_files;
pub mod offline;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::files_dir::FilesDir;
use super::output;
use crate::api::count;
use crate::config::documents;
use crate::config::files::{Found, Objects, Reader};

const MAX_DEPTH: usize = 32;
/// The files that are read in a directory. What each holds is told by its content.
const EXTENSIONS: [&str; 7] = ["yaml", "yml", "json", "bu", "butane", "fcc", "ign"];

#[derive(clap::Args)]
pub struct ReadArgs {
    /// The directory that Butane's `local` paths start from, and cannot leave
    #[arg(short = 'd', long, value_name = "DIR")]
    pub files_dir: Option<PathBuf>,
    /// Fail if there is any warning
    #[arg(long)]
    strict: bool,
}

impl ReadArgs {
    /// Butane and Ignition configs that name no role get `role`.
    pub fn read(&self, paths: &[PathBuf], role: &str) -> Result<Objects> {
        read(paths, self.files_dir.as_deref(), role)
    }

    /// Prints the warnings, and under `--strict` fails for them.
    pub fn warn(&self, warnings: &[String]) -> Result<()> {
        for warning in warnings {
            output::warning(warning);
        }

        ensure!(
            !self.strict || warnings.is_empty(),
            "--strict allows no warning, and got {}",
            count(warnings.len(), "warning")
        );
        Ok(())
    }
}

pub fn read(paths: &[PathBuf], files_dir: Option<&Path>, role: &str) -> Result<Objects> {
    let mut local = FilesDir::open(files_dir)?;
    let mut reader = Reader::new(&mut local, role);

    let mut found = Vec::new();
    for path in paths {
        let mut files = Vec::new();
        if let Err(error) = list_files(path, 0, &mut files) {
            found.push((path.clone(), Found::error(format!("{error:#}"))));
        }

        for file in files {
            let contents = read_file(&mut reader, &file);
            found.push((file, contents));
        }
    }

    // What a Butane config takes in is part of that config, even if it lies among the others.
    found.retain(|(file, _)| !local.has_read(file) || paths.contains(file));

    Ok(Objects::gather(found.into_iter().map(|(_, found)| found))?)
}

fn list_files(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    if is_standard_input(path) || !path.is_dir() {
        files.push(path.to_owned());
        return Ok(());
    }

    let shown = path.display();
    ensure!(
        depth <= MAX_DEPTH,
        "{shown} lies more than {MAX_DEPTH} directories deep; look for a symbolic link that loops"
    );

    for entry in visible_entries(path).with_context(|| format!("reading {shown}"))? {
        let extension = entry.extension().unwrap_or_default();
        let extension = extension.to_string_lossy().to_lowercase();

        if entry.is_dir() || EXTENSIONS.contains(&extension.as_str()) {
            list_files(&entry, depth + 1, files)?;
        }
    }
    Ok(())
}

/// In name order, without those that start with a dot.
fn visible_entries(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(directory)? {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().starts_with('.') {
            paths.push(entry.path());
        }
    }

    paths.sort();
    Ok(paths)
}

fn read_file(reader: &mut Reader<'_>, path: &Path) -> Found {
    let (shown, stem, bytes) = if is_standard_input(path) {
        let bytes = limited_bytes(std::io::stdin().lock());
        ("standard input".into(), "stdin".into(), bytes)
    } else {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let bytes = File::open(path).and_then(limited_bytes);
        (path.to_string_lossy(), stem, bytes)
    };

    match bytes {
        Ok(bytes) => reader.read(&shown, &stem, &bytes),
        Err(error) => Found::error(format!("reading {shown}: {error}")),
    }
}

/// One byte more than is allowed, so that the parser sees that there is too much.
fn limited_bytes(source: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut limited = source.take(documents::MAX_BYTES as u64 + 1);
    limited.read_to_end(&mut bytes)?;

    Ok(bytes)
}

fn is_standard_input(path: &Path) -> bool {
    path == Path::new("-")
}
