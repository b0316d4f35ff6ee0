//! Finding the database that an image uses, however its layers hold it.

use std::fs;
use std::io::Cursor;

use super::{RPMDB, STATUS, header, insert, layer, names, rpmdb, sqlite, status};
use crate::image::archive::{self, Member};
use crate::image::facts::Facts;
use crate::image::packages::installed;
use crate::image::scan;
use crate::image::tests::{facts, scanned, tree};

const SYSIMAGE: &str = "/usr/lib/sysimage/rpm/rpmdb.sqlite";
const LOG: &str = "/usr/share/rpm/rpmdb.sqlite-wal";

#[test]
fn a_database_is_found_in_each_usual_place_and_through_links() {
    for path in [RPMDB, SYSIMAGE, "/var/lib/rpm/rpmdb.sqlite"] {
        assert_eq!(names(&[&layer(path, rpmdb(&["b", "a"]), &[])]), "a b");
    }
    for path in [STATUS, "/usr/share/factory/var/lib/dpkg/status"] {
        assert_eq!(names(&[&layer(path, status(&["a"]), &[])]), "a");
    }

    let link = [("/var/lib/dpkg", "-> ../../usr/elsewhere")];
    let moved = layer("/usr/elsewhere/status", status(&["a"]), &link);
    assert_eq!(names(&[&moved]), "a");
}

#[test]
fn the_last_layers_database_counts_and_no_stale_copy() {
    let base = layer(RPMDB, rpmdb(&["old"]), &[]);
    let built = layer(RPMDB, rpmdb(&["new"]), &[]);
    let stale = layer(SYSIMAGE, rpmdb(&["stale"]), &[]);
    assert_eq!(names(&[&base, &built, &stale]), "new");

    let removal = tree(&[("/usr/share/rpm", "-")]);
    assert_eq!(
        names(&[&base, &removal]),
        "unknown: there is no RPM or dpkg database"
    );
}

#[test]
fn an_image_with_both_databases_has_the_packages_of_both() {
    let debian = layer(STATUS, status(&["a", "c"]), &[]);

    assert_eq!(names(&[&debian, &layer(RPMDB, rpmdb(&[]), &[])]), "a c");
    assert_eq!(
        names(&[&debian, &layer(RPMDB, rpmdb(&["b"]), &[])]),
        "a b c"
    );
}

#[test]
fn an_ostree_made_image_has_its_databases_as_hard_links() {
    let files = [(RPMDB, rpmdb(&["a"])), (STATUS, status(&["b"]).into())];
    let mut builder = tar::Builder::new(Vec::new());

    for (number, (path, bytes)) in files.iter().enumerate() {
        let object = format!("sysroot/ostree/repo/objects/ab/{number}.file");
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        builder
            .append_data(&mut header, &object, &bytes[..])
            .unwrap();

        header.set_entry_type(tar::EntryType::Link);
        header.set_size(0);
        builder
            .append_link(&mut header, &path[1..], &object)
            .unwrap();
    }

    let found = installed(&scanned(&builder.into_inner().unwrap())).unwrap();
    let names: Vec<&str> = found.packages.iter().map(|it| it.name.as_str()).collect();
    assert_eq!(names, ["a", "b"]);
}

#[test]
fn what_is_only_in_sqlites_log_is_not_missed() {
    let mut files = (Vec::new(), Vec::new());
    sqlite(|connection, path| {
        insert(connection, &header("a"));
        connection
            .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
            .unwrap();
        insert(connection, &header("b"));

        let log = path.with_file_name("rpmdb.sqlite-wal");
        files = (fs::read(path).unwrap(), fs::read(log).unwrap());
    });
    let (database, log) = files;

    let alone = layer(RPMDB, database, &[]);
    let mut together = alone.clone();
    together.insert(LOG.to_owned(), Member::file(log.clone()));

    assert_eq!(names(&[&alone]), "a");
    assert_eq!(names(&[&together]), "a b");
    assert!(names(&[&alone, &layer(LOG, log, &[])]).ends_with("log is in another layer"));
}

#[test]
fn reading_a_database_leaves_no_file_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let tar = archive::tar(&layer(RPMDB, rpmdb(&["a"]), &[])).unwrap();

    let stored = scan::layer(&tar[..], Cursor::new(Vec::new()), scratch.path()).unwrap();

    assert!(installed(&Facts::open(stored).unwrap()).is_ok());
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

#[test]
fn dpkgs_removed_packages_are_left_out_and_its_unfinished_ones_are_not() {
    let mut text = Vec::new();
    for (name, state) in [
        ("held", "hold ok installed"),
        ("purged", "purge ok not-installed"),
        ("removed", "deinstall ok config-files"),
        ("unpacked", "install ok unpacked"),
    ] {
        text.extend(format!("Package: {name}\nStatus: {state}\nVersion: 1\n").bytes());
        text.extend(b"Description: caf\xe9\n Package: not a field\n .\n\n");
    }

    assert_eq!(names(&[&layer(STATUS, text, &[])]), "held unpacked");
}

/// The tree's hash is in every config layer, and so in every digest.
#[test]
fn a_listing_is_no_part_of_the_trees_hash() {
    let with_listing = facts(&[&layer(STATUS, status(&["a"]), &[])]);
    let entries = with_listing.beneath("");
    let entries = entries
        .map(|(path, fact)| (path.to_owned(), fact))
        .collect();

    let without = Facts::open(Facts::encode(&entries, b"")).unwrap();

    assert_eq!(with_listing.tree, without.tree);
    assert!(installed(&with_listing).is_ok());
    assert!(installed(&without).is_err());
}
