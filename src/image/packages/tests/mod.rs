//! Tests of reading packages, and the helpers that make databases. `e2e` compares the lists with
//! those of `rpm` and `dpkg-query`.

mod damage;
mod finding;
mod order;
mod sbom;

use std::fs;
use std::path::Path;

use rusqlite::Connection;

use super::{Manager, Package, installed};
use crate::image::archive::Member;
use crate::image::tests::{Members, facts, tree};

const RPMDB: &str = "/usr/share/rpm/rpmdb.sqlite";
const STATUS: &str = "/var/lib/dpkg/status";
const SCHEMA: &str = "PRAGMA journal_mode = WAL;
    CREATE TABLE Packages (hnum INTEGER PRIMARY KEY AUTOINCREMENT, blob BLOB NOT NULL);";

/// From `NAME VERSION`, or `NAME VERSION ARCH`.
pub fn package(manager: Manager, words: &str) -> Package {
    let mut words = words.split(' ').map(str::to_owned);

    Package {
        name: words.next().unwrap(),
        version: words.next().unwrap(),
        arch: words.next().unwrap_or("all".to_owned()),
        manager,
        source: String::new(),
    }
}

/// Of version 1-1, and with no architecture.
fn header(name: &str) -> Vec<u8> {
    let mut numbers = Vec::new();
    let mut data = String::new();
    for (tag, text) in [(1000, name), (1001, "1"), (1002, "1")] {
        numbers.extend([tag, 6, data.len() as u32, 1]);
        data += &format!("{text}\0");
    }

    let numbers = [3, data.len() as u32].into_iter().chain(numbers);
    let mut blob: Vec<u8> = numbers.flat_map(u32::to_be_bytes).collect();
    blob.extend(data.bytes());
    blob
}

fn insert(connection: &Connection, blob: &[u8]) {
    let statement = "INSERT INTO Packages (blob) VALUES (?)";

    connection.execute(statement, [blob]).unwrap();
}

/// The file that `fill` leaves of a new database.
fn sqlite(fill: impl FnOnce(&Connection, &Path)) -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rpmdb.sqlite");

    let connection = Connection::open(&path).unwrap();
    connection.execute_batch(SCHEMA).unwrap();
    fill(&connection, &path);

    connection.close().unwrap();
    fs::read(path).unwrap()
}

fn rpmdb(names: &[&str]) -> Vec<u8> {
    sqlite(|connection, _| {
        for name in names {
            insert(connection, &header(name));
        }
    })
}

fn status(names: &[&str]) -> String {
    let paragraph = |name| format!("Package: {name}\nStatus: install ok installed\nVersion: 1\n\n");

    names.iter().map(paragraph).collect()
}

/// One file, and more entries as for [`tree`].
fn layer(path: &str, bytes: impl Into<Vec<u8>>, more: &[(&str, &str)]) -> Members {
    let mut members = tree(more);
    members.insert(path.to_owned(), Member::file(bytes.into()));

    members
}

/// The names of the packages in an image of these layers, or why they are unknown.
fn names(layers: &[&Members]) -> String {
    match installed(&facts(layers)) {
        Ok(found) => {
            let names: Vec<String> = found.packages.into_iter().map(|it| it.name).collect();
            names.join(" ")
        }
        Err(unknown) => format!("unknown: {unknown}"),
    }
}
