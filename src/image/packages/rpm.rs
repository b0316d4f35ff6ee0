//! RPM's SQLite database, whose table `Packages` has a `header` in each row.
//!
//! The file is anyone's, so SQLite is told to run nothing that its schema declares.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rusqlite::config::DbConfig;
use rusqlite::limits::Limit;
use rusqlite::{Connection, ErrorCode, OpenFlags, Row};
use tempfile::TempPath;

use super::{Package, collect, header};

/// SQLite's log is beside the database, with this after its name.
pub const LOG_SUFFIX: &str = "-wal";
/// One header is in memory at a time. Those of the largest packages have a few megabytes.
const MAX_HEADER_BYTES: i32 = 32 << 20;
/// The file is a private copy, so it needs no locks.
const WITHOUT_LOCKS: &str = "unix-none";

/// `log` has the transactions that `rpm` had not yet moved into the database.
pub fn read(database: &Path, log: Option<&Path>) -> Result<Vec<Package>> {
    // SQLite makes an empty log if there is none, so this is removed in either case.
    let mut log_name = database.as_os_str().to_owned();
    log_name.push(LOG_SUFFIX);
    let log_in_place = TempPath::try_from_path(log_name)?;
    if let Some(log) = log {
        fs::copy(log, &log_in_place)?;
    }

    let connection = open(database)?;
    let mut query = connection.prepare("SELECT hnum, blob FROM Packages")?;

    collect(query.query_and_then([], package)?)
}

/// Whether the fault lies with this machine, and not with the database.
pub fn is_local(error: &anyhow::Error) -> bool {
    use ErrorCode::{CannotOpen, DiskFull, OutOfMemory, SystemIoFailure};

    let sqlite = error.downcast_ref::<rusqlite::Error>();
    let code = sqlite.and_then(rusqlite::Error::sqlite_error_code);

    matches!(
        code,
        Some(CannotOpen | DiskFull | OutOfMemory | SystemIoFailure)
    )
}

fn open(database: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY;
    let connection = Connection::open_with_flags_and_vfs(database, flags, WITHOUT_LOCKS)?;

    connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_HEADER_BYTES)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;

    // Only in this mode does SQLite read a log without a third file, of shared memory.
    connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    connection.pragma_update(None, "cell_size_check", true)?;

    Ok(connection)
}

fn package(row: &Row<'_>) -> Result<Package> {
    let number: i64 = row.get(0)?;
    let blob = row.get_ref(1)?.as_blob()?;

    header::package(blob).with_context(|| format!("package {number}"))
}
