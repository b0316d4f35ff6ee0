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
            let source = escape(&record::carried_at(path));
            Some(format!("C \"{name}\" - - - - {source}\n"))
        }
        Kind::Link { target } => {
            let target = escape(target);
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
