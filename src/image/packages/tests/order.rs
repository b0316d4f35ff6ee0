//! The order of versions, against that of `rpm` and of `dpkg` themselves.

use std::cmp::Ordering;
use std::process::Command;

use super::package;
use crate::image::packages::Manager;

/// Prints the order of each pair of lines, as -1, 0 or 1.
const ASK_RPM: &str = r#"%{lua:
    local versions = {}
    for line in io.lines(os.getenv("VERSIONS")) do table.insert(versions, rpm.ver(line)) end
    for _, a in ipairs(versions) do
        for _, b in ipairs(versions) do print(a < b and "-1 " or b < a and "1 " or "0 ") end
    end
}"#;

/// Made of few pieces, so that many of them differ only late.
fn versions(count: usize, pieces: &[&str]) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(1);
    let part = |random: &mut fastrand::Rng| {
        let mut text = "1".to_owned();
        for _ in 0..random.usize(0..4) {
            text += pieces[random.usize(..pieces.len())];
        }
        text
    };

    let mut versions = Vec::new();
    for _ in 0..count {
        let epoch = ["", "", "", "", "0:", "2:", "10:"][random.usize(..7)];
        versions.push(format!(
            "{epoch}{}-{}",
            part(&mut random),
            part(&mut random)
        ));
    }
    versions
}

fn ours(manager: Manager, a: &str, b: &str) -> Ordering {
    let of = |version| package(manager, &format!("name {version}"));

    of(a).compare_version(&of(b))
}

#[test]
fn rpms_are_ordered_as_rpm_orders_them() {
    let huge = "99999999999999999999";
    let pieces = ["~", "^", ".", ".", "_", "+", "0", "1", "9", "a", "B", huge];
    let versions = versions(250, &pieces);

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, versions.join("\n")).unwrap();
    let output = Command::new("rpm")
        .args(["--eval", ASK_RPM])
        .env("VERSIONS", file.path())
        .output()
        .expect("rpm is not installed; run hack/tools.sh");

    let text = String::from_utf8(output.stdout).unwrap();
    let mut answers = text.split_whitespace();
    for a in &versions {
        for b in &versions {
            let theirs: i8 = answers.next().unwrap().parse().unwrap();
            assert_eq!(ours(Manager::Rpm, a, b) as i8, theirs, "{a} and {b}");
        }
    }
}

/// dpkg takes one pair at a time, so it is asked of the neighbours in laminate's order.
#[test]
fn debians_packages_are_ordered_as_dpkg_orders_them() {
    let huge = "99999999999999999999";
    let mut versions = versions(250, &["~", ".", ".", "+", "0", "1", "9", "a", "B", huge]);
    versions.extend(["1", "1-0", "1a", "1a0", "1a0~", "1-1-1"].map(str::to_owned));
    versions.sort_by(|a, b| ours(Manager::Dpkg, a, b));

    for pair in versions.windows(2) {
        let (a, b) = (&pair[0], &pair[1]);
        let is_equal = ours(Manager::Dpkg, a, b).is_eq();
        let relation = if is_equal { "eq" } else { "lt" };

        let status = Command::new("dpkg")
            .args(["--compare-versions", a, relation, b])
            .status()
            .expect("dpkg is not installed; run hack/tools.sh");
        assert!(status.success(), "{a} {relation} {b}");
    }
}

#[test]
fn a_version_that_is_not_ascii_has_a_place_too() {
    assert_eq!(ours(Manager::Dpkg, "ä1", "ä2"), Ordering::Less);
    assert_eq!(ours(Manager::Rpm, "ä1", "ä2"), Ordering::Less);
}
