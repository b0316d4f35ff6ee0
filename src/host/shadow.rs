//! Passwords in `/etc/shadow`, which `files` reads and sets like any managed path.
//!
//! The file is edited here, since `usermod -p` shows the hash to every process.

use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use rustix::fs::{FlockOperation, fcntl_lock};

use super::Host;
use super::root::Found;

const SHADOW: &str = "/etc/shadow";
const SECONDS_A_DAY: i64 = 24 * 3600;

impl Host {
    /// Locked, and matching no password once it is unlocked. An empty field would let anyone in.
    pub const NO_PASSWORD: &str = "!*";

    pub(super) fn password(&self, user: &str) -> Result<String> {
        let text = self.root.text(SHADOW)?.unwrap_or_default();
        let hash = text.lines().find_map(|line| {
            let fields = line.strip_prefix(user)?.strip_prefix(':')?;
            fields.split(':').next()
        });

        Ok(hash.unwrap_or(Self::NO_PASSWORD).to_owned())
    }

    pub(super) fn set_password(&self, user: &str, hash: &str) -> Result<()> {
        // The lock that the shadow tools take.
        let lock = std::fs::File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(self.root.join("/etc/.pwd.lock"))?;
        fcntl_lock(&lock, FlockOperation::LockExclusive).context("locking the password files")?;

        let Some(Found::File(file, meta)) = self.root.find(SHADOW)? else {
            bail!("the host has no {SHADOW}")
        };
        let today = Timestamp::now().as_second() / SECONDS_A_DAY;
        let shadow = with_password(&std::io::read_to_string(file)?, user, hash, today);

        self.write(SHADOW, shadow.as_bytes(), meta)
    }
}

/// The file's text with the user's hash replaced, or with a line added for the user. A
/// password ages from the day on which it was set.
fn with_password(shadow: &str, user: &str, hash: &str, today: i64) -> String {
    const NO_AGEING: &str = ":::::";

    let mut lines: Vec<String> = shadow.lines().map(str::to_owned).collect();
    let users_line = lines
        .iter_mut()
        .find(|line| line.split(':').next() == Some(user));

    match users_line {
        Some(line) => {
            let ageing = line.splitn(4, ':').nth(3).unwrap_or(NO_AGEING);
            *line = format!("{user}:{hash}:{today}:{ageing}");
        }
        None => lines.push(format!("{user}:{hash}:{today}:{NO_AGEING}")),
    }

    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_password_is_as_old_as_today_and_keeps_its_limits() {
        let set = |shadow| with_password(shadow, "core", "NEW", 20813);

        assert_eq!(
            set("core:OLD:19000:0:90:7:30::\n"),
            "core:NEW:20813:0:90:7:30::\n"
        );
        assert_eq!(set(""), "core:NEW:20813::::::\n");
    }
}
