//! A directory, ports and processes that all go away together, even if their owner is killed.

use std::ffi::OsStr;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, bail};

use crate::process::Process;
use crate::{lock, tools};

/// Below the kernel's range for outgoing connections, which could take a port while its server restarts.
const PORTS: std::ops::Range<u64> = 12_000..32_000;

#[derive(Clone)]
pub struct Sandbox(Arc<Inner>);

struct Inner {
    dir: PathBuf,
    /// A visitor has none.
    janitor: Option<Child>,
    /// A UDP socket with the number of a TCP port reserves that number against other sandboxes.
    reservations: Mutex<Vec<UdpSocket>>,
    network: OnceLock<Network>,
}

struct Network {
    namespace: PathBuf,
    address: Ipv4Addr,
}

impl Sandbox {
    /// A sandbox in the system's temporary directory.
    pub fn new() -> Result<Self> {
        Self::guard(
            &tempfile::Builder::new()
                .prefix("laminate-lab-")
                .tempdir()?
                .keep(),
        )
    }

    /// A sandbox in `dir`, which must not exist yet.
    pub fn at(dir: &Path) -> Result<Self> {
        fs::create_dir_all(dir.parent().unwrap_or(dir))?;
        fs::DirBuilder::new()
            .mode(0o700)
            .create(dir)
            .with_context(|| format!("creating {}", dir.display()))?;
        Self::guard(dir)
    }

    fn guard(dir: &Path) -> Result<Self> {
        let dir = dir.canonicalize()?;
        let janitor = Command::new("sh")
            .arg(tools::repository().join("e2e/templates/janitor.sh"))
            .arg(&dir)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let sandbox = Self::with_janitor(dir, Some(janitor));
        for name in ["groups", "logs", "home", "tmp"] {
            sandbox.subdir(name)?;
        }
        Ok(sandbox)
    }

    /// The sandbox of another process, which stays its owner.
    pub fn visit(dir: &Path) -> Result<Self> {
        let dir = dir
            .canonicalize()
            .with_context(|| format!("looking for a lab in {}", dir.display()))?;
        Ok(Self::with_janitor(dir, None))
    }

    fn with_janitor(dir: PathBuf, janitor: Option<Child>) -> Self {
        Self(Arc::new(Inner {
            dir,
            janitor,
            reservations: Mutex::default(),
            network: OnceLock::new(),
        }))
    }

    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    pub fn subdir(&self, relative: &str) -> Result<PathBuf> {
        let path = self.dir().join(relative);
        fs::create_dir_all(&path)?;
        Ok(path)
    }

    /// Writes a file and its parents, and returns its path.
    pub fn write(&self, relative: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.dir().join(relative);
        fs::create_dir_all(path.parent().unwrap_or(self.dir()))?;
        fs::write(&path, contents).with_context(|| format!("writing {}", path.display()))?;
        Ok(path)
    }

    /// A TCP port that is free, and that no other sandbox gets while this one lives.
    pub fn port(&self) -> Result<u16> {
        for attempt in 0..1000 {
            let port = u16::try_from(
                PORTS.start + RandomState::new().hash_one(attempt) % (PORTS.end - PORTS.start),
            )?;
            let address = (Ipv4Addr::LOCALHOST, port);
            if let Ok(reservation) = UdpSocket::bind(address)
                && TcpListener::bind(address).is_ok()
            {
                lock(&self.0.reservations).push(reservation);
                return Ok(port);
            }
        }
        bail!("no free port in {PORTS:?}")
    }

    /// The address that this sandbox's servers listen on.
    pub fn address(&self) -> Ipv4Addr {
        self.0
            .network
            .get()
            .map_or(Ipv4Addr::LOCALHOST, |network| network.address)
    }

    /// From now on, commands run in this network namespace and servers listen on this address of it.
    pub fn move_to_network(&self, namespace: PathBuf, address: Ipv4Addr) {
        self.0
            .network
            .get_or_init(|| Network { namespace, address });
    }

    /// A command whose home and temporary files are in the sandbox, so that it meets none of the user's settings.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = match self.0.network.get() {
            None => tools::command(program),
            Some(network) => {
                // By its path, as the caller may change PATH.
                let mut nsenter =
                    tools::command(tools::find("nsenter").unwrap_or_else(|_| "nsenter".into()));
                nsenter
                    .arg(format!("--net={}", network.namespace.display()))
                    .arg(program);
                nsenter
            }
        };
        command
            .env("HOME", self.dir().join("home"))
            .env("TMPDIR", self.dir().join("tmp"));
        for inherited in [
            "DOCKER_CONFIG",
            "REGISTRY_AUTH_FILE",
            "XDG_RUNTIME_DIR",
            "XDG_CONFIG_HOME",
            "XDG_CACHE_HOME",
        ] {
            command.env_remove(inherited);
        }
        for proxy in ["http_proxy", "https_proxy", "all_proxy"] {
            command.env_remove(proxy).env_remove(proxy.to_uppercase());
        }
        command
    }

    /// The binary under test, with no cluster.
    pub fn laminate(&self, args: &[&str]) -> Result<Command> {
        let mut command = self.command(tools::laminate()?);
        command.args(args);
        Ok(command)
    }

    /// Starts a server, logging to `logs/<name>.log`.
    pub fn spawn(&self, name: &str, command: Command) -> Result<Process> {
        let process = Process::new(self, name, command)?;
        process.start()?;
        Ok(process)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // Waiting closes the janitor's input, which is its signal.
        if let Some(janitor) = &mut self.janitor {
            let _ = janitor.wait();
        }
    }
}

impl Sandbox {
    /// With `LAB_HOLD` set, a failure keeps everything running, for a look, until this process is ended.
    pub fn hold_if_failed<T>(&self, outcome: Result<T>) -> Result<T> {
        if let Some(error) = outcome
            .as_ref()
            .err()
            .filter(|_| std::env::var_os("LAB_HOLD").is_some())
        {
            eprintln!(
                "{error:?}\nHolding {}; end process {}.",
                self.dir().display(),
                std::process::id()
            );
            loop {
                std::thread::park();
            }
        }
        outcome
    }
}
