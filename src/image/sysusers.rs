//! Translates between `sysusers.d` and the tables in `/etc/passwd` and `/etc/group`.
//!
//! A node keeps its own `/etc/passwd` once that has been changed, as it has on all of CoreOS. So
//! an account reaches nodes only through `systemd-sysusers`, which runs at each new image's boot.

use super::view::View;

pub const DIRECTORIES: [&str; 2] = ["/etc/sysusers.d", "/usr/lib/sysusers.d"];

/// A user's line has a type, a name, IDs, a comment and then the home.
const HOME_FIELD: usize = 4;

/// Lines in the form of `/etc/passwd` and `/etc/group`.
#[derive(Default)]
pub struct Tables {
    pub passwd: String,
    pub group: String,
}

/// The accounts that `sysusers.d` gives fixed IDs. Any other gets its ID on each node.
pub fn declared(view: &View<'_>) -> Tables {
    let lines = read_lines(view);
    let mut tables = Tables::default();

    // Groups come first, since a user's line may name one.
    for line in &lines {
        if let [kind, name, gid, ..] = &line[..]
            && kind == "g"
            && is_id(gid)
        {
            tables.add_group(name, gid);
        }
    }

    for line in &lines {
        if let [kind, name, ids, ..] = &line[..]
            && (kind == "u" || kind == "u!")
        {
            let home = line.get(HOME_FIELD).map_or("/", String::as_str);
            tables.add_user(name, ids, home);
        }
    }

    tables
}

/// The fields of each line of each file.
fn read_lines(view: &View<'_>) -> Vec<Vec<String>> {
    let mut lines = Vec::new();

    for directory in DIRECTORIES {
        for path in view.beneath(directory) {
            if path.ends_with(".conf")
                && let Some(text) = view.text(&path)
            {
                lines.extend(text.lines().filter_map(shlex::split));
            }
        }
    }

    lines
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
        let name = group[0];
        let old_members = members(&row(&base.group, name).unwrap_or_default());

        for member in members(&group) {
            if !old_members.contains(&member) {
                lines.push(format!("m {} {}", quoted(member), quoted(name)));
            }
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
    fn add_group(&mut self, name: &str, gid: &str) {
        self.group += &format!("{name}:x:{gid}:\n");
    }

    /// `ids` is `UID`, `UID:GID` or `UID:GROUP`.
    fn add_user(&mut self, name: &str, ids: &str, home: &str) {
        let (uid, group) = ids.split_once(':').unwrap_or((ids, name));
        if !is_id(uid) {
            return;
        }

        if group == name && row(&self.group, name).is_none() {
            self.add_group(name, uid);
        }

        let gid_by_name = row(&self.group, group).and_then(|row| row.get(2).copied());
        let gid = gid_by_name.unwrap_or(group);
        self.passwd += &format!("{name}:x:{uid}:{gid}::{home}:\n");
    }
}

fn is_id(text: &str) -> bool {
    text.parse::<u32>().is_ok()
}

/// The users in a row of `/etc/group`.
fn members<'a>(group: &[&'a str]) -> Vec<&'a str> {
    let [_, _, _, list, ..] = group else {
        return Vec::new();
    };

    list.split(',')
        .filter(|member| !member.is_empty())
        .collect()
}

fn quoted(field: &str) -> String {
    if field.is_empty() {
        return "-".to_owned();
    }

    let escaped = field
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('%', "%%");

    format!("\"{escaped}\"")
}
