use std::collections::BTreeMap;
use std::io::Cursor;
use std::path::Path;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::archive::{self, Blob, Body, Member};
use super::facts::{Facts, Shape};
use super::layer::{self, ConfigLayer, Made, Needs};
use super::manifest::{Image, Manifest};
use super::record::Kind;
use super::*;
use crate::config::Input;
use crate::config::tests::{file, files, ignition, render, seeded, units};

pub type Members = BTreeMap<String, Member>;

/// `"-> target"` is a link, `"/"` a directory of mode 0750, `"-"` a whiteout, and all else a file.
pub fn tree(entries: &[(&str, &str)]) -> Members {
    let member = |text: &str| match (text, text.strip_prefix("-> ")) {
        (_, Some(target)) => Member {
            body: Body::Link(target.into()),
            mode: 0o777,
            owner: (0, 0),
        },
        ("/", _) => Member {
            body: Body::Directory,
            mode: 0o750,
            owner: (0, 7),
        },
        ("-", _) => Member {
            body: Body::Whiteout,
            mode: 0,
            owner: (0, 0),
        },
        _ => Member::file(text.to_owned()),
    };
    entries
        .iter()
        .map(|(path, text)| (path.to_string(), member(text)))
        .collect()
}

fn scanned(layer: &[u8]) -> Facts {
    Facts::open(scan::layer(archive::decompress(layer).unwrap(), Cursor::new(Vec::new())).unwrap())
        .unwrap()
}

pub fn facts(layers: &[&Members]) -> Facts {
    let layers: Vec<Facts> = layers
        .iter()
        .map(|members| scanned(&archive::tar(members).unwrap()))
        .collect();
    Facts::open(Facts::flatten(&layers)).unwrap()
}

pub fn base() -> Members {
    tree(&[
        ("/etc/chrony.conf", "pool a\n"),
        (
            "/etc/containers/registries.conf",
            "unqualified-search-registries = [\"a\"]\n",
        ),
        ("/etc/group", "root:x:0:\ncore:x:1001:\n"),
        (
            "/etc/passwd",
            "root:x:0:0::/root:\ncore:x:1000:1001::/home/core:\n",
        ),
        ("/etc/private", "/"),
        (
            "/etc/systemd/system/multi-user.target.wants/old.service",
            "-> /usr/lib/systemd/system/old.service",
        ),
        ("/home", "-> var/home"),
        ("/usr/bin/tool", "binary"),
        (
            "/usr/lib/systemd/system/old.service",
            "[Install]\nWantedBy=multi-user.target\n",
        ),
        ("/usr/local", "-> ../var/usrlocal"),
    ])
}

pub fn made(inputs: &[Input]) -> anyhow::Result<Made> {
    layer::make(
        layer::Reader::Node { built_on: None },
        &render(inputs)?.rendered,
        &facts(&[&base()]),
        &BTreeMap::new(),
    )
}

fn flattened(made: &Made) -> Facts {
    let base = scanned(&archive::tar(&base()).unwrap());
    Facts::open(Facts::flatten(&[base, scanned(&made.packed.gzip.bytes)])).unwrap()
}

#[test]
fn later_layers_remove_and_replace() {
    let upper = tree(&[
        ("/etc/chrony.conf", "-"),
        ("/usr/bin/.wh..wh..opq", ""),
        ("/usr/bin/new", "x"),
        ("/home/a", "y"),
    ]);
    let flat = facts(&[&base(), &upper]);
    assert!(flat.get("/etc/chrony.conf").is_none());
    assert_eq!(
        flat.beneath("/usr/bin")
            .map(|(path, _)| path)
            .collect::<Vec<_>>(),
        ["/usr/bin/new"]
    );
    assert!(flat.get("/var/home/a").is_some());
}

#[test]
fn logs_do_not_change_the_tree_and_programs_do() {
    let with = |path| facts(&[&base(), &tree(&[("/var/lib", "/"), (path, "x")])]).tree;
    assert_eq!(with("/var/log/dnf.log"), with("/var/cache/other"));
    assert_ne!(with("/var/log/dnf.log"), with("/usr/bin/tool"));
}

#[test]
fn an_ostree_made_image_gives_up_its_hard_linked_files() {
    let object = "sysroot/ostree/repo/objects/ab/cd.file";
    let mut builder = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(5);
    header.set_mode(0o600);
    builder
        .append_data(&mut header, object, &b"hello"[..])
        .unwrap();
    header.set_entry_type(tar::EntryType::Link);
    header.set_size(0);
    builder
        .append_link(&mut header, "./usr/etc/motd", object)
        .unwrap();
    let zstd = zstd::encode_all(&builder.into_inner().unwrap()[..], 1).unwrap();
    let fact = scanned(&zstd).get("/etc/motd").unwrap();
    assert_eq!(
        (fact.shape, fact.mode, fact.content),
        (Shape::File, 0o600, Some("hello".into()))
    );
}

#[test]
fn appending_gives_the_bases_bytes_and_one_copy() {
    let append = |path| {
        files(
            "a",
            json!([{"path": path, "append": [{"source": "data:,more"}]}]),
        )
    };
    assert_eq!(
        made(&[append("/etc/chrony.conf")])
            .unwrap()
            .layer
            .content("/etc/chrony.conf")
            .unwrap(),
        "pool a\nmore"
    );
    assert!(
        made(&[append("/usr/bin/tool")])
            .err()
            .unwrap()
            .is::<Needs>()
    );
}

#[test]
fn paths_follow_the_bases_links_and_keep_its_directories() {
    let mut script = file("/usr/local/bin/x", "v1");
    script["user"] = json!({"name": "core"});
    let keys = ignition(
        "b",
        json!({"passwd": {"users": [{"name": "core", "sshAuthorizedKeys": ["k2", "k1\n"]}]}}),
    );
    let made = made(&[
        files("a", json!([script, file("/etc/private/a", "")])),
        keys,
    ])
    .unwrap();
    let flat = flattened(&made);
    assert_eq!(flat.get("/usr/local").unwrap().shape, Shape::Link);
    assert_eq!(
        flat.get("/usr/lib/laminate/var/usrlocal/bin/x")
            .unwrap()
            .owner,
        (1000, 0)
    );
    assert_eq!(
        flat.get("/etc/private").map(|fact| (fact.mode, fact.owner)),
        Some((0o750, (0, 7)))
    );
    assert_eq!(
        made.layer.record.entries["/var/usrlocal/bin/x"]
            .declared
            .as_deref(),
        Some("/usr/local/bin/x")
    );
    assert_eq!(
        made.layer
            .content("/var/home/core/.ssh/authorized_keys.d/ignition")
            .unwrap(),
        "k1\nk2\n"
    );
}

#[test]
fn what_does_not_fit_the_base_is_refused() {
    let link = |path, target| {
        ignition(
            "a",
            json!({"storage": {"links": [{"path": path, "target": target}]}}),
        )
    };
    for (input, expected) in [
        (
            files("a", json!([file("/etc/chrony.conf/b", "")])),
            "/etc/chrony.conf is a file",
        ),
        (
            files("a", json!([file("/etc/private", "")])),
            "is a directory in the base",
        ),
        (
            files("a", json!([file("/usr/local", "")])),
            "would break the host",
        ),
        (
            files(
                "a",
                json!([file("/usr/local/a", ""), file("/var/usrlocal/a", "")]),
            ),
            "same path on the host",
        ),
        (
            files("a", json!([{"path": "/etc/a", "user": {"name": "nobody"}}])),
            "no user \"nobody\"",
        ),
        (link("/var/usrlocal", "/usr/local"), "form a loop"),
    ] {
        let error = made(&[input]).err().unwrap();
        assert!(
            error.is::<Unfit>() && error.to_string().contains(expected),
            "{expected}: {error}"
        );
    }
}

#[test]
fn a_unit_that_exists_nowhere_is_reported() {
    let made = made(&[units(
        "a",
        json!([{"name": "ghost.service", "enabled": true}]),
    )])
    .unwrap();
    assert!(
        made.warnings[0].contains("ghost.service cannot be enabled"),
        "{:?}",
        made.warnings
    );
}

fn links_under(root: &Path, directory: &str, links: &mut BTreeMap<String, String>) {
    for entry in std::fs::read_dir(root.join(&directory[1..]))
        .unwrap()
        .map(Result::unwrap)
    {
        let path = format!("{directory}/{}", entry.file_name().display());
        match std::fs::read_link(entry.path()) {
            Ok(target) => drop(links.insert(path, target.display().to_string())),
            Err(_) if entry.path().is_dir() => links_under(root, &path, links),
            Err(_) => {}
        }
    }
}

#[test]
fn unit_links_are_those_that_systemctl_makes() {
    let shipped = [
        ("a.timer", "[Install]\n  WantedBy = timers.target\n"),
        (
            "b.service",
            "[Service]\nWantedBy=no.target\n[Install]\nRequiredBy=x.target \\\n# c\n y.target\nAlias=c.service\nAlso=a.timer\n",
        ),
        (
            "d@.service",
            "[Install]\nWantedBy=multi-user.target w-%i.target\nDefaultInstance=one\nAlias=dd@.service\n",
        ),
        (
            "e.service",
            "[Install]\nWantedBy=gone.target\nWantedBy=\nWantedBy=%N.target\nAlso=e.service\n",
        ),
        (
            "e.service.d/10-more.conf",
            "[Install]\nWantedBy=more.target\n",
        ),
        ("f.service", "-> b.service"),
    ];
    let mut members = base();
    for (name, text) in shipped {
        members.extend(tree(&[(&format!("/usr/lib/systemd/system/{name}"), text)]));
    }
    let base = facts(&[&members]);
    let enabled = [
        "a.timer",
        "b.service",
        "d@.service",
        "d@two.service",
        "e.service",
        "f.service",
    ]
    .map(|name| (name, true));
    for (name, enable) in enabled
        .into_iter()
        .chain([("old.service", false), ("old.service", true)])
    {
        let root = tempfile::tempdir().unwrap();
        tar::Archive::new(&archive::tar(&members).unwrap()[..])
            .unpack(root.path())
            .unwrap();
        let mut systemctl = std::process::Command::new("systemctl");
        let output = systemctl
            .arg("--root")
            .arg(root.path())
            .args([if enable { "enable" } else { "disable" }, name])
            .output();
        let output = output.expect("systemctl is not installed; run hack/tools.sh");
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let mut theirs = BTreeMap::new();
        links_under(root.path(), "/etc", &mut theirs);

        let rendered = render(&[units("a", json!([{"name": name, "enabled": enable}]))])
            .unwrap()
            .rendered;
        let made = layer::make(
            layer::Reader::Node { built_on: None },
            &rendered,
            &base,
            &BTreeMap::new(),
        )
        .unwrap();
        let flat = Facts::open(Facts::flatten(&[
            base.clone(),
            scanned(&made.packed.gzip.bytes),
        ]))
        .unwrap();
        let ours = flat
            .beneath("/etc")
            .filter(|(_, fact)| fact.shape == Shape::Link);
        assert_eq!(
            ours.map(|(path, fact)| (path.to_owned(), fact.detail))
                .collect::<BTreeMap<_, _>>(),
            theirs,
            "{name}"
        );
    }
}

#[test]
fn the_digest_of_a_known_image_never_changes_and_unknown_fields_survive() {
    let config = json!({"rootfs": {"diff_ids": []}, "config": {"Labels": {"a": "b"}, "Healthcheck": {}}, "odd": 1});
    let lower = Image::of_parts(Blob::new(config.to_string()), &[]);
    let made = made(&[files("a", json!([file("/etc/a", &"text ".repeat(50_000))]))]).unwrap();
    let image = lower
        .append(&made.packed, "worker", "rendered-worker-1")
        .unwrap();
    let config: Value = image.config_json().unwrap();
    assert_eq!(
        (&config["odd"], &config["config"]["Labels"]["a"]),
        (&json!(1), &json!("b"))
    );
    assert_eq!(
        image.config_layer().unwrap().unwrap().digest,
        made.packed.gzip.digest
    );
    assert_eq!(
        Manifest::parse(image.manifest.blob).unwrap().blob.digest,
        "sha256:2514e350137435c2c5ddadfa5096268b6d38781d443acec9080aeb4cfb8d2722"
    );
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_flattened_layer_has_what_was_declared(
        declared in prop::collection::btree_map(
            "/(etc|etc/private|usr/local|usr/share)/[a-b ]{1,120}/[a-z%\"]\\.x",
            ("[ -~]{0,30}", 0u32..256, 0u32..3_000_000, any::<bool>()),
            0..8,
        ),
    ) {
        let (mut plain, mut links) = (Vec::new(), Vec::new());
        for (path, (text, mode, uid, is_link)) in &declared {
            let mut entry = if *is_link { json!({"path": path, "target": format!("/x//{}", text.repeat(5))}) } else { file(path, text) };
            (entry["mode"], entry["user"]) = (json!(mode), json!({"id": uid}));
            if *is_link { links.push(entry) } else { plain.push(entry) }
        }
        let made = made(&[ignition("a", json!({"storage": {"files": plain, "links": links}}))]).unwrap();
        let flat = flattened(&made);
        prop_assert_eq!(&ConfigLayer::open(&made.packed.gzip.bytes).unwrap().record, &made.layer.record);
        for (path, (text, mode, uid, is_link)) in &declared {
            let on_host = path.replace("/usr/local", "/var/usrlocal");
            let fact = flat.get(&record::carried_at(&on_host)).unwrap();
            let kind = made.layer.record.entries[&on_host].kind.clone();
            prop_assert_eq!(fact.owner, (*uid, 0));
            if *is_link {
                prop_assert_eq!(&fact.detail, &format!("/x//{}", text.repeat(5)));
                prop_assert_eq!(kind, Kind::Link { target: fact.detail });
            } else {
                prop_assert_eq!((fact.mode, &fact.detail), (*mode, &crate::api::sha256_hex(text.as_bytes())));
                prop_assert_eq!(kind, Kind::File { sha256: fact.detail });
            }
        }
    }
}

fn on_base(more: &[(&str, &str)], inputs: &[Input]) -> Made {
    let base = facts(&[&base(), &tree(more)]);

    layer::make(
        layer::Reader::Node { built_on: None },
        &render(inputs).unwrap().rendered,
        &base,
        &BTreeMap::new(),
    )
    .unwrap()
}

fn keys_of(user: &str) -> Input {
    ignition(
        "keys",
        json!({"passwd": {"users": [{"name": user, "sshAuthorizedKeys": ["k"]}]}}),
    )
}

#[test]
fn sshd_is_pointed_at_the_keys_where_it_would_not_look_and_would_obey() {
    const INCLUDES: &str = "Include /etc/ssh/sshd_config.d/*.conf\n";
    let fedora = format!("{INCLUDES}AuthorizedKeysFile\t.ssh/authorized_keys\n");
    let config = |text| ("/etc/ssh/sshd_config", text);
    let overridden = (
        "/etc/ssh/sshd_config.d/10-a.conf",
        "AuthorizedKeysFile /etc/keys/%u",
    );

    for (base, key_files, warnings) in [
        (
            vec![config(fedora.as_str())],
            Some(".ssh/authorized_keys"),
            0,
        ),
        (
            vec![config(INCLUDES)],
            Some(".ssh/authorized_keys .ssh/authorized_keys2"),
            0,
        ),
        (
            vec![config(INCLUDES), ("/usr/libexec/ssh-key-dir", "")],
            None,
            0,
        ),
        (vec![config(INCLUDES), overridden], None, 1),
        (vec![config("PermitRootLogin no")], None, 1),
    ] {
        let made = on_base(&base, &[keys_of("core")]);

        let expected = key_files
            .map(|files| format!("AuthorizedKeysFile {files} {}\n", sshd::KEYS_FILE).into());
        assert_eq!(
            (made.layer.content(sshd::DROP_IN), made.warnings.len()),
            (expected.as_ref(), warnings),
            "{base:?}"
        );
    }
}

#[test]
fn a_user_with_a_fixed_id_in_sysusers_can_own_files_and_have_keys() {
    let shipped = [("/usr/lib/sysusers.d/a.conf", "# a\ng ops 880\nu loose -\n")];
    let declared = file(
        "/etc/sysusers.d/b.conf",
        "u deploy 881:ops \"Deploy user\" /home/deploy /bin/sh\n",
    );
    let mut owned = file("/etc/a", "");
    owned["user"] = json!({"name": "deploy"});

    let made = on_base(
        &shipped,
        &[files("a", json!([owned, declared])), keys_of("deploy")],
    );

    let entries = &made.layer.record.entries;
    let keys = &entries["/var/home/deploy/.ssh/authorized_keys.d/ignition"];
    assert_eq!((keys.uid, keys.gid, entries["/etc/a"].uid), (881, 880, 881));
    assert!(on_base(&shipped, &[keys_of("loose")]).warnings[0].contains("fixed ID"));
}

#[test]
fn an_anchor_that_the_base_cannot_compile_is_named() {
    let anchor = [files(
        "a",
        json!([file("/etc/pki/ca-trust/source/anchors/a.crt", "")]),
    )];

    assert!(on_base(&[], &anchor).warnings[0].contains("no update-ca-trust"));
    assert!(
        on_base(&[("/usr/bin/update-ca-trust", "")], &anchor)
            .warnings
            .is_empty()
    );
}
