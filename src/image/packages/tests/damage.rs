//! A database that cannot be read gives a reason, and never a shorter list or a failed scan.

use std::collections::BTreeMap;
use std::io;

use super::{RPMDB, STATUS, header, insert, layer, names, rpmdb, sqlite, status};
use crate::image::facts::{Fact, Facts, Shape};
use crate::image::packages::gather::Gatherer;
use crate::image::packages::{self, installed, listing};
use crate::image::tests::facts;

#[test]
fn each_fault_is_named() {
    let with_sql = |sql| sqlite(|connection, _| connection.execute_batch(sql).unwrap());
    let endless = "DROP TABLE Packages; CREATE VIEW Packages AS
        WITH RECURSIVE n(hnum) AS (SELECT 1 UNION ALL SELECT hnum FROM n)
        SELECT hnum, x'' AS blob FROM n WHERE hnum = 0";
    let bad_row = sqlite(|connection, _| {
        insert(connection, &header("a"));
        insert(connection, &header("b")[..30]);
    });
    let truncated = rpmdb(&["a"])[..4096].to_vec();
    let long = "a".repeat(513);

    let cases: [(&str, Vec<u8>, &str); 12] = [
        (RPMDB, rpmdb(&[]), "the package database is empty"),
        (RPMDB, Vec::new(), "there is no RPM or dpkg database"),
        (RPMDB, "text".into(), "it is not a package database"),
        (RPMDB, truncated, "malformed"),
        (RPMDB, bad_row, "package 2: its header is cut short"),
        (RPMDB, with_sql("DROP TABLE Packages"), "no such table"),
        (RPMDB, with_sql(endless), "cannot be read"),
        (RPMDB, rpmdb(&[&long]), "longer than 512 bytes"),
        ("/var/lib/rpm/Packages", "x".into(), "Berkeley DB"),
        ("/usr/lib/sysimage/rpm/Packages.db", "x".into(), "NDB"),
        (
            STATUS,
            (status(&["a"]) + "Package: b\n").into(),
            "b has no Status",
        ),
        (STATUS, (status(&["a"]) + "Pack").into(), "malformed"),
    ];

    for (path, bytes, reason) in cases {
        let layer = layer(path, bytes, &[]);
        let said = names(&[&layer]);

        assert!(said.starts_with("unknown: "), "{said}");
        assert!(said.contains(reason), "{reason:?} is not in {said:?}");
        assert!(listing::are_final(&facts(&[&layer])), "{said}");
    }
}

#[test]
fn one_unreadable_database_spoils_the_list_of_the_other() {
    let debian = layer(STATUS, status(&["a"]), &[]);
    let said = names(&[&debian, &layer(RPMDB, "text", &[])]);

    assert!(said.starts_with("unknown: /usr/share/rpm/rpmdb.sqlite cannot be read"));
}

#[test]
fn a_header_that_is_cut_anywhere_is_refused() {
    let whole = header("a");

    assert_eq!(packages::header::package(&whole).unwrap().arch, "(none)");
    for length in 0..whole.len() {
        assert!(packages::header::package(&whole[..length]).is_err());
    }
}

/// The facts of a layer whose status file claims this size, and is copied into `scratch`.
fn gathered(scratch: &str, size: u64) -> Facts {
    let text = status(&["a"]);
    let mut gatherer = Gatherer::new(scratch.as_ref());

    let mut file = gatherer.watch(STATUS, size, text.as_bytes()).unwrap();
    assert_eq!(io::read_to_string(&mut file).unwrap(), text);
    gatherer.hold("hash", file);

    let fact = Fact {
        detail: "hash".to_owned(),
        ..Fact::new(Shape::File, 0o644)
    };
    let entries = BTreeMap::from([(STATUS.to_owned(), fact)]);
    let listings = gatherer.finish(&entries).unwrap();

    Facts::open(Facts::encode(&entries, listings.as_bytes())).unwrap()
}

#[test]
fn a_fault_of_this_machine_is_not_kept_and_one_of_the_image_is() {
    let no_room = gathered("/dev/null/absent", 50);
    assert!(installed(&no_room).unwrap_err().0.contains("the cache"));
    assert!(!listing::are_final(&no_room));

    let too_large = gathered("/dev/null/absent", 33 << 20);
    assert!(installed(&too_large).unwrap_err().0.ends_with("32 MiB"));
    assert!(listing::are_final(&too_large));
}

#[test]
fn facts_from_before_listings_are_not_opened() {
    let earlier = format!("2 {} 0 0\n\n", "0".repeat(64));

    assert!(Facts::open(earlier.into()).is_err());
}
