//! `laminate first-boot`: the flags of the role in `daemon::first_boot`, and its exit status.
//!
//! `templates/first-boot/run.sh` runs it. Printed configs keep a copy of that script, so these flags
//! and statuses never change.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::daemon::first_boot::{self, Job, Outcome};
use crate::host::Host;
use crate::registry::access::{Access, AccessArgs};

const NEEDS_REBOOT: u8 = 10;
const PROXY_VARIABLES: [&str; 3] = ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"];

/// Run the role that moves a new machine to an image, as `laminate ignition` has it do
#[derive(clap::Args)]
#[command(
    after_help = "It exits with 0 once the machine runs the image, and with 10 for a reboot."
)]
pub struct Args {
    /// The image, by tag or by digest
    #[arg(value_name = "REF")]
    image: String,
    /// Where the machine's root directory is
    #[arg(long, value_name = "DIR")]
    root: PathBuf,
    /// A PEM public key. With any, one of them must have signed the image
    #[arg(long, value_name = "FILE")]
    public_key: Vec<PathBuf>,
    #[command(flatten)]
    access: AccessArgs,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let host = Host::open(&args.root, false).context("--root")?;

    // The host's tool does not inherit these, and is lent them.
    let variable = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
    let mut access = Access {
        proxy: PROXY_VARIABLES.into_iter().filter_map(variable).collect(),
        ..Access::default()
    };
    args.access.add_to(&mut access)?;

    let read = |path: &PathBuf| {
        std::fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))
    };
    let job = Job {
        image: args.image.parse().context("REF")?,
        access,
        public_keys: args.public_key.iter().map(read).collect::<Result<_>>()?,
    };

    Ok(match first_boot::run(&host, &job).await? {
        Outcome::Arrived => ExitCode::SUCCESS,
        Outcome::Staged => ExitCode::from(NEEDS_REBOOT),
    })
}
