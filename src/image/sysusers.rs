//! Between `sysusers.d` and the tables in `/etc/passwd` and `/etc/group`.
//!
//! A node keeps its own `/etc/passwd` once that has been changed, as it has on all of CoreOS. So
//! an account reaches nodes only through `systemd-sysusers`, which runs at each new image's boot.

use super::view::View;

pub const DIRECTORIES: [&str; 2] = ["/etc/sysusers.d", "/usr/lib/sysusers.d"];

/// Lines in the form of `/etc/passwd` and `/etc/group`.
#[derive(Default)]
pub struct Tables {
    pub passwd: String,
    pub group: String,
}

/// The accounts that `sysusers.d` gives fixed IDs. Any other gets its ID on each node.
pub fn declared(view: &View<'_>) -> Tables {
    let files = DIRECTORIES
        .iter()
        .flat_map(|directory| view.beneath(directory));
    let texts: Vec<String> = files
        .filter(|path| path.ends_with(".conf"))
        .filter_map(|path| view.text(&path))
        .collect();
    let lines: Vec<Vec<String>> = texts
        .iter()
        .flat_map(|text| text.lines())
        .filter_map(shlex::split)
        .collect();
    let lines: Vec<Vec<&str>> = lines
        .iter()
        .map(|words| words.iter().map(String::as_str).collect())
        .collect();

    let mut tables = Tables::default();
    for line in &lines {
        if let ["g", name, gid, ..] = line[..]
            && is_id(gid)
        {
            tables.group += &format!("{name}:x:{gid}:\n");
        }
    }
    for line in &lines {
        if let ["u" | "u!", name, ids, ref rest @ ..] = line[..] {
            tables.add_user(name, ids, rest.get(1).unwrap_or(&"/"));
        }
    }

    tables
}

/// The `sysusers.d` file that makes the accounts which `image` has and `base` lacks.
pub fn additions(base: &Tables, image: &Tables) -> String {
    let mut lines = Vec::new();

    for group in rows(&image.group) {
        if let [name, _, gid, ..] = group[..]
            && row(&base.group, name).is_none()
        {
            lines.push(format!("g {} {}", quoted(name), quoted(gid)));
        }
    }

    for user in rows(&image.passwd) {
        if let [name, _, uid, gid, comment, home, shell] = user[..]
            && row(&base.passwd, name).is_none()
        {
            let fields = [name, &format!("{uid}:{gid}"), comment, home, shell].map(quoted);
            lines.push(format!("u {}", fields.join(" ")));
        }
    }

    for group in rows(&image.group) {
        let before = row(&base.group, group[0]).unwrap_or_default();
        for member in members(&group).filter(|member| members(&before).all(|old| old != *member)) {
            lines.push(format!("m {} {}", quoted(member), quoted(group[0])));
        }
    }

    lines.iter().map(|line| format!("{line}\n")).collect()
}

/// The fields of the first line with this name.
pub fn row<'a>(table: &'a str, name: &str) -> Option<Vec<&'a str>> {
    rows(table).find(|row| row[0] == name)
}

pub fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect())
}

impl Tables {
    /// `ids` is `UID`, `UID:GID` or `UID:GROUP`.
    fn add_user(&mut self, name: &str, ids: &str, home: &str) {
        let (uid, group) = ids.split_once(':').unwrap_or((ids, name));
        if !is_id(uid) {
            return;
        }

        if group == name && row(&self.group, name).is_none() {
            self.group += &format!("{name}:x:{uid}:\n");
        }

        let named = row(&self.group, group).and_then(|row| row.get(2).copied());
        let gid = named.unwrap_or(group);
        self.passwd += &format!("{name}:x:{uid}:{gid}::{home}:\n");
    }
}

fn is_id(text: &str) -> bool {
    text.parse::<u32>().is_ok()
}

fn members<'a>(group: &[&'a str]) -> impl Iterator<Item = &'a str> + use<'a> {
    group
        .get(3)
        .copied()
        .unwrap_or_default()
        .split(',')
        .filter(|member| !member.is_empty())
}

fn quoted(field: &str) -> String {
    if field.is_empty() {
        return "-".to_owned();
    }

    format!(
        "\"{}\"",
        field
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('%', "%%")
    )
}
