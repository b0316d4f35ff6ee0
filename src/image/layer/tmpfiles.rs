//! The `tmpfiles.d` lines that give a machine its `/var` content at its first boot.
//!
//! They are for a machine that is installed straight from the image. On a running node the daemon
//! puts the same content in place, from the record.

use crate::image::record::{self, Entry, Kind, Record};

pub const PATH: &str = "/usr/lib/tmpfiles.d/laminate.conf";

pub fn lines(record: &Record) -> String {
    let in_var = record
        .entries
        .iter()
        .filter(|(path, _)| record::is_in_var(path));

    in_var
        .filter_map(|(path, entry)| line(path, entry))
        .collect()
}

/// The fields are type, path, mode, user, group, age and argument.
fn line(path: &str, entry: &Entry) -> Option<String> {
    let Entry { mode, uid, gid, .. } = entry;
    let name = escape(path);

    match &entry.kind {
        Kind::File { .. } => {
            let source = escape_argument(&record::carried_at(path));
            Some(format!("C \"{name}\" - - - - {source}\n"))
        }
        Kind::Link { target } => {
            let target = escape_argument(target);
            Some(format!("L \"{name}\" - - - - {target}\n"))
        }
        Kind::Directory => Some(format!("d \"{name}\" {mode:04o} {uid} {gid} -\n")),
        // A colon applies the value only to a directory that has to be made.
        Kind::Parent => Some(format!("d \"{name}\" :{mode:04o} :{uid} :{gid} -\n")),
        Kind::Absent | Kind::Secret { .. } => None,
    }
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\")
        .replace('%', "%%")
        .replace('"', "\\\"")
}

/// The argument cannot be quoted. systemd trims the white space around it, and takes `-` for no
/// argument at all, but does both before it reads `\x` escapes.
fn escape_argument(text: &str) -> String {
    if text == "-" {
        return hex_escape('-');
    }

    let escaped = escape(text);
    let mut argument = String::new();
    for (offset, c) in escaped.char_indices() {
        let is_at_edge = offset == 0 || offset == escaped.len() - 1;
        if is_at_edge && c.is_ascii_whitespace() {
            argument.push_str(&hex_escape(c));
        } else {
            argument.push(c);
        }
    }

    argument
}

fn hex_escape(ascii: char) -> String {
    format!("\\x{:02x}", u32::from(ascii))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Any other change would move the digest of an image that was right.
    #[test]
    fn only_what_systemd_would_lose_is_written_in_hex() {
        assert_eq!(escape_argument("  a  "), r"\x20 a \x20");
        assert_eq!(escape_argument("-"), r"\x2d");
        assert_eq!(escape_argument("-a b-"), "-a b-");
    }
}
