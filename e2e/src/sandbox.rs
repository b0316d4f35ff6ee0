//! A directory, ports and processes that all go away together, even if their owner is killed.
//!
//! Everything else in the lab lives in one. The cleaning is done by `e2e/templates/janitor.sh`, a
//! process that waits for its owner's end.

use std::ffi::OsStr;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, bail};

use crate::process::Process;
use crate::{lock, tools};

/// Below the kernel's range for outgoing connections, which could take a port while its server
/// restarts.
const PORTS: Range<u64> = 12_000..32_000;

const HOSTS: &str = "hosts";

/// The variables through which a command could find the user's own settings.
const USER_SETTINGS: [&str; 5] = [
    "DOCKER_CONFIG",
    "REGISTRY_AUTH_FILE",
    "XDG_RUNTIME_DIR",
    "XDG_CONFIG_HOME",
    "XDG_CACHE_HOME",
];
const PROXIES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

/// Clones share it, and the last one removes it.
#[derive(Clone)]
pub struct Sandbox(Arc<Inner>);

struct Inner {
    dir: PathBuf,
    /// A visitor has none.
    janitor: Option<Child>,
    /// A UDP socket with the number of a TCP port reserves that number against other sandboxes.
    reservations: Mutex<Vec<UdpSocket>>,
    network: OnceLock<Network>,
    /// Where its servers listen, if that is not IPv4's loopback.
    address: OnceLock<IpAddr>,
    /// The laminate to run, if it is not the one under test.
    binary: Mutex<Option<PathBuf>>,
    variables: Mutex<Vec<(String, String)>>,
}

struct Network {
    namespace: PathBuf,
}

impl Sandbox {
    /// A sandbox in the system's temporary directory.
    pub fn new() -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("laminate-lab-").tempdir()?;

        Self::own(&dir.keep())
    }

    /// A sandbox in `dir`, which must not exist yet.
    pub fn at(dir: &Path) -> Result<Self> {
        fs::create_dir_all(dir.parent().unwrap_or(dir))?;
        fs::DirBuilder::new()
            .mode(0o700)
            .create(dir)
            .with_context(|| format!("creating {}", dir.display()))?;

        Self::own(dir)
    }

    /// The sandbox of another process, which stays its owner.
    pub fn visit(dir: &Path) -> Result<Self> {
        let dir = dir
            .canonicalize()
            .with_context(|| format!("looking for a lab in {}", dir.display()))?;

        Ok(Self::with_janitor(dir, None))
    }

    fn own(dir: &Path) -> Result<Self> {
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

    fn with_janitor(dir: PathBuf, janitor: Option<Child>) -> Self {
        Self(Arc::new(Inner {
            dir,
            janitor,
            reservations: Mutex::default(),
            network: OnceLock::new(),
            address: OnceLock::new(),
            binary: Mutex::default(),
            variables: Mutex::default(),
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
            let offset = RandomState::new().hash_one(attempt) % (PORTS.end - PORTS.start);
            let port = u16::try_from(PORTS.start + offset)?;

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
    pub fn address(&self) -> IpAddr {
        let chosen = self.0.address.get().copied();

        chosen.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// That address with a port, as it stands in a URL.
    pub fn endpoint(&self, port: u16) -> String {
        SocketAddr::new(self.address(), port).to_string()
    }

    /// From now on, servers listen on IPv6's loopback, and for commands `localhost` is that alone.
    pub fn move_to_ipv6(&self) -> Result<()> {
        self.0.address.get_or_init(|| Ipv6Addr::LOCALHOST.into());

        self.write(HOSTS, "::1 localhost\n")?;
        Ok(())
    }

    /// From now on, commands run in this network namespace, and servers listen on this address.
    pub fn move_to_network(&self, namespace: PathBuf, address: Ipv4Addr) {
        self.0.network.get_or_init(|| Network { namespace });
        self.0.address.get_or_init(|| address.into());
    }

    /// A command whose home and temporary files are in the sandbox, so that it meets none of the
    /// user's settings.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = match self.0.network.get() {
            Some(network) => network.command(program),
            None if self.address().is_ipv6() => with_hosts(&self.dir().join(HOSTS), program),
            None => tools::command(program),
        };

        command.env("HOME", self.dir().join("home"));
        command.env("TMPDIR", self.dir().join("tmp"));
        for name in USER_SETTINGS {
            command.env_remove(name);
        }
        for name in PROXIES {
            command.env_remove(name).env_remove(name.to_uppercase());
        }
        command.envs(lock(&self.0.variables).clone());

        command
    }

    /// Commands that are made from now on have this variable.
    pub fn set_env(&self, name: &str, value: &str) {
        lock(&self.0.variables).push((name.to_owned(), value.to_owned()));
    }

    /// The laminate that this sandbox runs: the one under test, unless `use_binary` named another.
    pub fn binary(&self) -> Result<PathBuf> {
        match &*lock(&self.0.binary) {
            Some(binary) => Ok(binary.clone()),
            None => tools::laminate(),
        }
    }

    /// Commands and processes that are made from now on run this laminate.
    pub fn use_binary(&self, binary: &Path) {
        *lock(&self.0.binary) = Some(binary.to_owned());
    }

    /// laminate, with no cluster.
    pub fn laminate(&self, args: &[&str]) -> Result<Command> {
        let mut command = self.command(self.binary()?);
        command.args(args);

        Ok(command)
    }

    /// Starts a server, logging to `logs/<name>.log`.
    pub fn spawn(&self, name: &str, command: Command) -> Result<Process> {
        let process = Process::new(self, name, command)?;
        process.start()?;

        Ok(process)
    }

    /// With `LAB_HOLD` set, a failure keeps everything running until this process is ended.
    pub fn hold_if_failed<T>(&self, outcome: Result<T>) -> Result<T> {
        let Err(error) = &outcome else {
            return outcome;
        };
        if std::env::var_os("LAB_HOLD").is_none() {
            return outcome;
        }

        let dir = self.dir().display();
        let pid = std::process::id();
        eprintln!("{error:?}\nHolding {dir}; end process {pid}.");
        loop {
            std::thread::park();
        }
    }
}

impl Network {
    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        // By its path, as the caller may change PATH.
        let nsenter = tools::find("nsenter").unwrap_or_else(|_| "nsenter".into());

        let mut command = tools::command(nsenter);
        command.arg(format!("--net={}", self.namespace.display()));
        command.arg(program);
        command
    }
}

/// The program sees this file as `/etc/hosts`, in a mount namespace of its own.
pub fn with_hosts(hosts: &Path, program: impl AsRef<OsStr>) -> Command {
    // By their paths, as the caller may change PATH.
    let find = |name: &str| tools::find(name).unwrap_or_else(|_| name.into());
    let script = r#""$1" --bind "$2" /etc/hosts && shift 2 && exec "$@""#;

    let mut command = tools::command(find("unshare"));
    command.args(["--mount", "/bin/sh", "-c", script, "sh"]);
    command.arg(find("mount")).arg(hosts).arg(program);
    command
}

impl Drop for Inner {
    fn drop(&mut self) {
        // Waiting closes the janitor's input, which is its signal.
        if let Some(janitor) = &mut self.janitor {
            let _ = janitor.wait();
        }
    }
}
