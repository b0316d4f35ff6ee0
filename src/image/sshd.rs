//! Making sshd read the file that holds a config's SSH keys.
//!
//! Keys go where Ignition puts them. CoreOS's sshd looks there through `ssh-key-dir`, and a plain
//! bootc or ostree base's does not.

use anyhow::Result;

use super::record::Entry;
use super::view::View;
use crate::config::rendered::FILE_MODE;

/// Relative to a home directory.
pub const KEYS_FILE: &str = ".ssh/authorized_keys.d/ignition";
/// sshd takes a setting's first value, so a late name lets a site's own drop-in win.
pub const DROP_IN: &str = "/etc/ssh/sshd_config.d/99-laminate-keys.conf";

const CONFIG: &str = "/etc/ssh/sshd_config";
const DROP_INS: &str = "/etc/ssh/sshd_config.d";
const DEFAULT_KEY_FILES: &str = ".ssh/authorized_keys .ssh/authorized_keys2";

/// Adds a drop-in where sshd needs and would obey one, and otherwise warns.
pub fn point_at_keys(view: &mut View<'_>) -> Result<()> {
    let Some(config) = view.text(CONFIG) else {
        return Ok(());
    };
    let drop_ins: Vec<String> = view
        .beneath(DROP_INS)
        .iter()
        .filter_map(|path| view.text(path))
        .collect();
    let drop_ins = drop_ins.join("\n");

    let has_key_dir = view.shape_at("/usr/libexec/ssh-key-dir").is_some();
    let names_keys = |text: &str| {
        value(text, "AuthorizedKeysFile").is_some_and(|files| files.contains("authorized_keys.d"))
    };
    if has_key_dir || names_keys(&config) || names_keys(&drop_ins) {
        return Ok(());
    }

    let reads_drop_ins =
        value(&config, "Include").is_some_and(|files| files.contains("sshd_config.d/"));
    if !reads_drop_ins || value(&drop_ins, "AuthorizedKeysFile").is_some() {
        view.warnings.push(format!(
            "the base's sshd does not read ~/{KEYS_FILE}, so the SSH keys let nobody in; add that file to its AuthorizedKeysFile"
        ));
        return Ok(());
    }

    let files = value(&config, "AuthorizedKeysFile").unwrap_or(DEFAULT_KEY_FILES);
    let drop_in = view.file(format!("AuthorizedKeysFile {files} {KEYS_FILE}\n").into());

    view.put(DROP_IN.to_owned(), Entry::new(drop_in, FILE_MODE, (0, 0)))
}

/// The first value of a keyword, outside any `Match` block.
fn value<'a>(config: &'a str, keyword: &str) -> Option<&'a str> {
    let settings = config
        .lines()
        .filter_map(|line| line.trim().split_once([' ', '\t', '=']));
    let mut global = settings.take_while(|(key, _)| !key.eq_ignore_ascii_case("Match"));

    global
        .find(|(key, _)| key.eq_ignore_ascii_case(keyword))
        .map(|(_, value)| value.trim())
}
