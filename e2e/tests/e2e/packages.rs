//! What is installed in an image: the lists against `rpm` and `dpkg-query`, the SBOM against SPDX's
//! own validator, and a new base on its way through a pool.

use std::process::Command;

use anyhow::{Context, Result};
use laminate_e2e::packages::{DpkgDatabase, Rpm, RpmDatabase};
use laminate_e2e::{Lab, Layer, Registry, Run, Sandbox, wait_for, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, live, set_paused, settle_on_mark};

const OLD: [(&str, &str); 4] = [
    ("kernel", "6.17.4-200"),
    ("libstdc++", "15.2~rc1-1"),
    ("nano", "8.5^git1-2"),
    ("openssl", "1:3.5.4-1"),
];
const NEW: [(&str, &str); 4] = [
    ("kernel", "6.17.9-200"),
    ("libstdc++", "15.2-1"),
    ("openssl", "1:3.5.1-1"),
    ("tcpdump", "14:4.99-1"),
];

fn rpm_database(sandbox: &Sandbox, packages: &[(&str, &str)]) -> Result<RpmDatabase> {
    let rpms = packages.iter().map(|(name, it)| Rpm::new(name, it));

    RpmDatabase::of(sandbox, &rpms.collect::<Vec<_>>())
}

/// Lines of a name, a version and an architecture, as laminate's JSON has them.
fn as_listed<'a>(lines: impl Iterator<Item = &'a str>) -> Value {
    let mut rows: Vec<Vec<&str>> = lines.map(|line| line.split(' ').collect()).collect();
    rows.sort();

    let entry = |row: Vec<&str>| json!({"name": row[0], "version": row[1], "arch": row[2]});
    rows.into_iter().map(entry).collect()
}

fn listed_by_rpm(database: &RpmDatabase) -> Result<Value> {
    let mut query = database.rpm();
    query.args(["-qa", "--queryformat", "%{NAME} %{EVR} %{ARCH}\n"]);

    Ok(as_listed(query.run()?.lines()))
}

fn listed_by_dpkg(database: &DpkgDatabase) -> Result<Value> {
    let format = "${db:Status-Status} ${Package} ${Version} ${Architecture}\n";
    let mut query = database.dpkg_query();
    let text = query.args(["--show", "--showformat", format]).run()?;

    let installed = text.lines().filter_map(|it| it.strip_prefix("installed "));
    Ok(as_listed(installed))
}

#[test]
fn the_lists_are_those_of_rpm_and_dpkg_and_the_sbom_is_valid() -> Result<()> {
    let registry = Registry::start()?;
    let sandbox = &registry.sandbox;
    let base = registry.push_base()?.pinned;
    let push =
        |lower, layer: Layer| registry.push_layer(lower, &layer, &registry.reference("os/a:1"));
    let packages = |image: &str, format| -> Result<Command> {
        sandbox.laminate(&["packages", "--image", image, "-o", format])
    };

    let said = packages(&base, "json")?.refusal()?;
    assert_has(&said, "are unknown: there is no RPM or dpkg database");

    let rpms = rpm_database(sandbox, &OLD)?;
    rpms.rpm().args(["--erase", "--justdb", "kernel"]).run()?;
    let with_rpms = push(&base, rpms.layer()?)?;
    let listed = packages(&with_rpms, "json")?.json()?;
    assert_eq!(listed, listed_by_rpm(&rpms)?);
    assert_eq!(listed[2]["version"], "1:3.5.4-1");

    let debs = [
        ("g++", "4:12.2~rc1-3+b1"),
        ("gone", "1"),
        ("tzdata", "2026a"),
    ];
    let debs = DpkgDatabase::of(sandbox, &debs)?;
    debs.dpkg().args(["--remove", "gone"]).run()?;
    let listed = packages(&push(&base, debs.layer()?)?, "json")?.json()?;
    assert_eq!(listed, listed_by_dpkg(&debs)?);
    assert_eq!(listed[1]["name"], "tzdata");

    let with_both = push(&with_rpms, debs.layer()?)?;
    let sbom = packages(&with_both, "spdx")?.run()?;
    let validate = |text: &str| {
        let file = sandbox.write("sbom.spdx.json", text)?;
        sandbox.command("pyspdxtools").arg("-i").arg(file).run()
    };
    validate(&sbom)?;
    assert!(validate(&sbom.replace("pkg:rpm/", "rpm/")).is_err());
    Ok(())
}

#[test]
fn a_new_base_says_what_it_changes_from_the_plan_to_the_nodes() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let tag = lab.registry.reference("os/rpms:stable");
    let push = |database: &RpmDatabase, tag: &str| {
        // Real packages would change other files too.
        let mark = listed_by_rpm(database)?.to_string();
        let layer = database.layer()?.file("/usr/share/mark", 0o644, mark);
        lab.registry.push_layer(&lab.base.pinned, &layer, tag)
    };

    let old = rpm_database(&lab.sandbox, &OLD)?;
    push(&old, &tag)?;
    let mut settings = live(&["/etc/a"]);
    settings["baseImage"] = json!(tag);
    lab.take_over(settings)?;

    let listed = lab.laminate(&["packages", "worker", "-o", "json"]).json()?;
    assert_eq!(listed, listed_by_rpm(&old)?);

    let new = rpm_database(&lab.sandbox, &NEW)?;
    let next = push(&new, &lab.registry.reference("os/rpms:next"))?;
    let mut plan = lab.laminate(&["plan", "worker", "--base", &next, "-o", "json"]);
    let planned = plan.json()?[0].take();
    assert_eq!(planned["installed"], expected_changes());

    lab.configure(json!({"baseUpdates": "Manual"}))?;
    set_paused(&lab, true)?;
    push(&new, &tag)?;
    approval_shows_the_changes(&lab, &next)?;
    find_follows_the_rollout(&lab)?;
    diff_and_history_agree_with_the_plan(&lab, &planned)?;

    an_sbom_is_attached_and_goes_with_its_image(&lab)?;
    a_damaged_database_stops_no_rollout(&lab)
}

fn expected_changes() -> Value {
    let changes = [
        ("kernel", Some("6.17.4-200"), Some("6.17.9-200")),
        ("openssl", Some("1:3.5.4-1"), Some("1:3.5.1-1")),
        ("libstdc++", Some("15.2~rc1-1"), Some("15.2-1")),
        ("tcpdump", None, Some("14:4.99-1")),
        ("nano", Some("8.5^git1-2"), None),
    ];

    let entry = |(name, from, to)| json!({"name": name, "arch": "noarch", "from": from, "to": to});
    changes.into_iter().map(entry).collect()
}

/// The sum of the sizes of an image's last layers.
fn size_of_top(lab: &Lab, image: &str, count: usize) -> Result<u64> {
    let manifest = lab.registry.crane(&["manifest", image]).json()?;
    let layers = manifest["layers"].as_array().context("no layers")?;

    let top = layers.iter().rev().take(count);
    Ok(top.filter_map(|layer| layer["size"].as_u64()).sum())
}

fn approval_shows_the_changes(lab: &Lab, base: &str) -> Result<()> {
    let shown = wait_for("the base to wait", || {
        lab.laminate(&["approve", "worker", "--dry-run", "-o", "json"])
            .json()
    })?;
    assert_eq!(shown["installed"], expected_changes());
    assert_eq!(shown["downloadBytes"], size_of_top(lab, base, 1)?);

    let layered = lab.api.get("layeredpools", "worker")?;
    assert!(!layered["metadata"].to_string().contains("approved"));

    let said = lab.laminate(&["approve", "worker"]).run()?;
    assert_has(&said, "2 upgraded, 1 downgraded, 1 added, 1 removed");
    assert_has(&said, "this downgrades openssl");
    assert_has(&said, "Each node downloads");
    wait_until("a revision", || Ok(lab.history()?.len() == 2))
}

fn find_follows_the_rollout(lab: &Lab) -> Result<()> {
    let find = |name| -> Result<Value> {
        let found = lab
            .laminate(&["packages", "--find", name, "-o", "json"])
            .json()?;
        let rows = found.as_array().into_iter().flatten();

        let brief = |row: &Value| json!([row["revision"], row["version"], row["nodes"]]);
        Ok(rows.map(brief).collect())
    };

    assert_eq!(
        find("openssl")?,
        json!([[2, "1:3.5.1-1", 0], [1, "1:3.5.4-1", 1]])
    );
    assert_eq!(find("nan*")?, json!([[2, null, 0], [1, "8.5^git1-2", 1]]));

    set_paused(lab, false)?;
    lab.settle("worker")?;
    assert_eq!(find("openssl")?, json!([[2, "1:3.5.1-1", 1]]));
    Ok(())
}

fn diff_and_history_agree_with_the_plan(lab: &Lab, planned: &Value) -> Result<()> {
    let diff = lab.laminate(&["diff", "worker", "-o", "json"]).json()?;
    assert_eq!(diff["installed"], expected_changes());
    assert_eq!(diff["downgrades"], json!(["openssl"]));

    // The database's layer, and the config layer.
    let size = size_of_top(lab, &newest_image(lab)?, 2)?;
    assert_eq!(diff["downloadBytes"], size);
    assert_eq!(planned["downloadBytes"], size);

    let summary = lab.history()?[0]["summary"].clone();
    assert_eq!(summary, "kernel 6.17.4 → 6.17.9, 4 more (1 downgraded)");
    Ok(())
}

fn newest_image(lab: &Lab) -> Result<String> {
    let history = lab.history()?;

    Ok(history[0]["image"].as_str().context("no image")?.to_owned())
}

fn an_sbom_is_attached_and_goes_with_its_image(lab: &Lab) -> Result<()> {
    let edit = |text| {
        lab.write_files("50-a", &[("/etc/a", text)])?;
        lab.settle("worker")
    };
    let manifest = |reference: &str| lab.registry.crane(&["manifest", reference]).json();

    edit("first")?;
    let image = newest_image(lab)?;
    let (repository, digest) = image.split_once('@').context("no digest")?;
    let at = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap_or_default();
        format!("{repository}@{digest}")
    };

    let index = index_of(&image);
    assert!(manifest(&index).is_err());
    lab.configure(json!({"attachSbom": true}))?;
    let sbom = at(&wait_for("the SBOM", || manifest(&index))?["manifests"][0]);

    let artifact = manifest(&sbom)?;
    assert_eq!(artifact["artifactType"], "application/spdx+json");
    assert_eq!(artifact["subject"]["digest"], digest);
    assert_eq!(
        lab.registry
            .crane(&["blob", &at(&artifact["layers"][0])])
            .json()?,
        lab.laminate(&["packages", "worker", "-o", "spdx"]).json()?
    );
    assert_eq!(newest_image(lab)?, image);

    // Someone else lists a manifest of their own beside the next image's SBOM.
    edit("second")?;
    let second = newest_image(lab)?;
    let shared = index_of(&second);
    wait_for("the next SBOM", || manifest(&shared))?;
    let mut append = lab.registry.crane(&["index", "append", &shared]);
    append.args(["--tag", &shared, "--manifest", &lab.base.pinned]);
    append.run()?;

    // The revision that a rollback would return to is kept too.
    edit("third")?;
    edit("fourth")?;
    lab.configure(json!({"retention": {"revisions": 1}}))?;
    wait_until("both images to be collected", || {
        Ok(manifest(&image).is_err() && manifest(&second).is_err())
    })?;
    assert!(manifest(&sbom).is_err());
    assert!(manifest(&index).is_err());

    let left = manifest(&shared)?["manifests"].take();
    assert!(
        lab.base
            .pinned
            .ends_with(left[0]["digest"].as_str().unwrap())
    );
    assert_eq!(left[1], Value::Null);

    let newest = index_of(&newest_image(lab)?);
    wait_for("the last SBOM", || manifest(&newest)).map(drop)
}

fn a_damaged_database_stops_no_rollout(lab: &Lab) -> Result<()> {
    let damaged = "SQLite format 3\0".repeat(1000);
    let layer = Layer::default().file("/usr/share/rpm/rpmdb.sqlite", 0o644, damaged);
    let tag = lab.registry.reference("os/rpms:damaged");
    let base = lab.registry.push_layer(&lab.base.pinned, &layer, &tag)?;

    lab.configure(json!({"baseImage": base, "baseUpdates": "Automatic", "retention": null}))?;
    settle_on_mark(lab, "")?;

    let reason = "rpmdb.sqlite cannot be read: file is not a database";
    let diff = lab.laminate(&["diff", "worker", "-o", "json"]).json()?;
    assert_eq!(diff["installed"], Value::Null);
    assert_has(&diff["installedUnknown"].to_string(), reason);

    wait_until("a warning that there is no SBOM", || {
        let status = &lab.api.get("layeredpools", "worker")?["status"];
        Ok(status["warnings"].to_string().contains(reason))
    })
}

/// The tag that lists an image's referrers, since the lab's registry has no API for that.
fn index_of(image: &str) -> String {
    image.replace("@sha256:", ":sha256-")
}
