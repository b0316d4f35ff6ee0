//! Places a config's SSH keys, and makes sshd read them.
//!
//! Keys go where Ignition and the MCO put them. CoreOS's sshd looks there through `ssh-key-dir`,
//! and a plain bootc or ostree base's does not.

use std::collections::BTreeSet;

use anyhow::Result;

use super::accounts::Account;
use super::archive::ROOT;
use super::record::{Entry, Kind};
use super::view::View;
use crate::config::rendered::FILE_MODE;

/// Relative to a home directory.
pub const KEYS_FILE: &str = ".ssh/authorized_keys.d/ignition";
/// sshd takes a setting's first value, so a late name lets a site's own drop-in win.
pub const DROP_IN: &str = "/etc/ssh/sshd_config.d/99-laminate-keys.conf";

const CONFIG: &str = "/etc/ssh/sshd_config";
const DROP_INS: &str = "/etc/ssh/sshd_config.d";
const DEFAULT_KEY_FILES: &str = ".ssh/authorized_keys .ssh/authorized_keys2";

pub fn place_keys(view: &mut View<'_>, account: &Account, keys: &BTreeSet<String>) -> Result<()> {
    if keys.is_empty() {
        return Ok(());
    }

    let home = &account.home;
    let entry = |kind: Kind, mode: u32| Entry {
        ssh_keys: true,
        ..Entry::new(kind, mode, (account.uid, account.gid))
    };

    for directory in ["", "/.ssh", "/.ssh/authorized_keys.d"] {
        let path = view.resolve(&format!("{home}{directory}"), true)?;
        if !view.exists(&path) {
            view.put(path, entry(Kind::Parent, 0o700))?;
        }
    }

    let lines: String = keys.iter().map(|key| format!("{key}\n")).collect();
    let file = view.store_file(lines.into());
    let path = view.resolve(&format!("{home}/{KEYS_FILE}"), false)?;

    view.put(path, entry(file, 0o600))
}

/// Adds a drop-in where sshd needs and would obey one, and otherwise warns.
pub fn point_at_keys(view: &mut View<'_>) -> Result<()> {
    let Some(config) = view.text(CONFIG) else {
        return Ok(());
    };
    let drop_ins = text_of_drop_ins(view);

    let has_key_dir = view.exists("/usr/libexec/ssh-key-dir");
    if has_key_dir || names_keys_directory(&config) || names_keys_directory(&drop_ins) {
        return Ok(());
    }

    let includes = value(&config, "Include").unwrap_or_default();
    let reads_drop_ins = includes.contains("sshd_config.d/");
    let would_be_overridden = key_files(&drop_ins).is_some();
    if !reads_drop_ins || would_be_overridden {
        view.warnings.push(format!(
            "the base's sshd does not read ~/{KEYS_FILE}, so the SSH keys let nobody in; \
             add that file to its AuthorizedKeysFile"
        ));
        return Ok(());
    }

    let files = key_files(&config).unwrap_or(DEFAULT_KEY_FILES);
    let setting = format!("AuthorizedKeysFile {files} {KEYS_FILE}\n");
    let drop_in = view.store_file(setting.into());

    view.put(DROP_IN.to_owned(), Entry::new(drop_in, FILE_MODE, ROOT))
}

fn text_of_drop_ins(view: &View<'_>) -> String {
    let paths = view.beneath(DROP_INS);
    let texts: Vec<String> = paths.iter().filter_map(|path| view.text(path)).collect();

    texts.join("\n")
}

fn names_keys_directory(config: &str) -> bool {
    key_files(config).is_some_and(|files| files.contains("authorized_keys.d"))
}

fn key_files(config: &str) -> Option<&str> {
    value(config, "AuthorizedKeysFile")
}

/// The first value of a keyword, outside any `Match` block.
fn value<'a>(config: &'a str, keyword: &str) -> Option<&'a str> {
    for line in config.lines() {
        let Some((key, value)) = line.trim().split_once([' ', '\t', '=']) else {
            continue;
        };

        if key.eq_ignore_ascii_case("Match") {
            break;
        }
        if key.eq_ignore_ascii_case(keyword) {
            return Some(value.trim());
        }
    }

    None
}
