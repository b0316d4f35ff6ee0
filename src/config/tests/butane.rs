//! What Butane adds to Ignition. The end-to-end tests compare public files with Butane's output.

use serde_json::json;

use super::reading::{assert_start_with, errors, rendering, text_at};
use crate::config::Rendering;
use crate::config::rendered::{Kind, Owner};

const LOCAL_FILES: [(&str, &str); 5] = [
    ("motd", "hello\r\n"),
    ("keys", "\u{feff}key-b\r\n\r\nkey-c\r\n"),
    ("id_ed25519", "-----BEGIN OPENSSH PRIVATE KEY-----\n"),
    ("tree/run", "#!/bin/sh\n"),
    ("tree/sub/a.conf", "a\n"),
];

/// `body` starts at line 3 of the file.
fn with_header<T>(version: &str, body: &str, read: fn(&[(&str, &str)]) -> T) -> T {
    let variant = if version.starts_with('4') {
        "openshift"
    } else {
        "fcos"
    };
    let text = format!("variant: {variant}\nversion: {version}\n{body}");

    read(&[&[("a.bu", text.as_str())], &LOCAL_FILES[..]].concat())
}

fn translated(body: &str) -> Rendering {
    with_header("1.7.0", body, rendering)
}

fn mode_at(rendering: &Rendering, path: &str) -> Option<u32> {
    rendering.rendered.entries[path].mode
}

#[test]
fn every_stable_version_is_read_and_no_other() {
    let fcos = (0..=7).map(|minor| format!("1.{minor}.0"));
    let openshift = (8..=22).map(|minor| format!("4.{minor}.0"));
    let body = "storage: {files: [{path: /etc/a, contents: {inline: b}}]}";

    for version in fcos.chain(openshift) {
        assert_eq!(
            text_at(&with_header(&version, body, rendering), "/etc/a"),
            "b"
        );
    }
    for version in [
        "1.8.0-experimental",
        "1.8.0",
        "1.5",
        "4.7.0",
        "4.10",
        "4.23.0",
    ] {
        let expected = format!("a.bu:2: version: \"{version}\" is not supported; use one of ");
        assert_start_with(&with_header(version, body, errors), &[&expected]);
    }
    assert_eq!(
        errors(&[("a.bu", "variant: flatcar\nversion: 1.0.0")]),
        ["a.bu:1: variant: \"flatcar\" is not supported; use fcos or openshift"]
    );
}

#[test]
fn inline_text_stays_as_it_was_typed() {
    for typed in [
        "1",
        "1.10",
        "010",
        "0x1F",
        "yes",
        "Off",
        "1e3",
        "2026-01-01",
        "1_000",
    ] {
        let body = format!("storage: {{files: [{{path: /etc/a, contents: {{inline: {typed}}}}}]}}");

        assert_eq!(text_at(&translated(&body), "/etc/a"), typed);
    }
}

#[test]
fn large_contents_survive_their_compression() {
    let long = "a".repeat(100_000);
    let body = format!("storage: {{files: [{{path: /etc/a, contents: {{inline: {long}}}}}]}}");

    assert_eq!(text_at(&translated(&body), "/etc/a"), long);
}

#[test]
fn local_files_are_taken_in() {
    let rendering = translated(
        "\
storage:
  files:
  - {path: /etc/motd, contents: {local: motd}, append: [{inline: '!'}, {local: motd}]}
systemd:
  units:
  - {name: a.service, contents_local: motd, dropins: [{name: b.conf, contents_local: tree/run}]}
passwd:
  users:
  - {name: core, ssh_authorized_keys: [key-a], ssh_authorized_keys_local: [keys]}
",
    );

    let unit = "/etc/systemd/system/a.service";
    assert_eq!(text_at(&rendering, "/etc/motd"), "hello\r\n!hello\r\n");
    assert_eq!(text_at(&rendering, unit), "hello\r\n");
    assert_eq!(
        text_at(&rendering, &format!("{unit}.d/b.conf")),
        "#!/bin/sh\n"
    );
    assert_eq!(
        json!(rendering.rendered.users["core"].ssh_keys),
        json!(["key-a", "key-b", "key-c"])
    );
    assert_eq!(rendering.warnings, [""; 0]);
}

#[test]
fn a_tree_gives_files_whose_modes_the_config_may_set() {
    let plain = translated("storage: {trees: [{local: tree, path: /opt/}]}");
    let private =
        translated("storage: {trees: [{local: tree}], files: [{path: /sub/a.conf, mode: 0600}]}");

    let paths: Vec<&String> = plain.rendered.entries.keys().collect();
    assert_eq!(paths, ["/opt/run", "/opt/sub/a.conf"]);
    assert_eq!(mode_at(&plain, "/opt/run"), Some(0o755));
    assert_eq!(text_at(&private, "/sub/a.conf"), "a\n");
    assert_eq!(mode_at(&private, "/sub/a.conf"), Some(0o600));
}

#[test]
fn a_tree_with_an_owner_has_its_directories_too() {
    let rendering = translated(
        "storage: {trees: [{local: tree, path: /opt/a, user: {id: 7}, file_mode: 0640, \
         dir_mode: 0750}]}",
    );

    let entries = &rendering.rendered.entries;
    assert_eq!(entries["/opt/a"].kind, Kind::Directory);
    assert_eq!(mode_at(&rendering, "/opt/a"), Some(0o750));
    assert_eq!(mode_at(&rendering, "/opt/a/run"), Some(0o640));
    assert!(
        entries
            .values()
            .all(|entry| entry.user == Some(Owner::Id(7)))
    );
}

#[test]
fn the_variant_openshift_gives_a_name_and_the_machines_settings() {
    let body = "\
metadata: {name: 50-a, labels: {a/b: true}}
openshift: {kernel_arguments: [quiet, 3], extensions: [usbguard], kernel_type: realtime}
";

    let rendering = with_header("4.20.0", body, rendering);

    assert_eq!(rendering.order, ["50-a"]);
    assert_eq!(rendering.written.kernel_arguments, ["quiet", "3"]);
    assert_eq!(rendering.written.extensions, ["usbguard"]);
    assert_eq!(rendering.rendered.kernel_type.unwrap(), "realtime");
}

#[test]
fn file_systems_get_the_units_that_butane_writes() {
    let rendering = translated(
        "\
storage:
  luks: [{name: data, clevis: {tang: [{url: 'https://tang.example.com'}]}}]
  filesystems:
  - {device: /dev/mapper/data, path: /var/my-data, format: xfs, mount_options: [ro],
     with_mount_unit: true}
  - {device: /dev/vdb, format: swap, with_mount_unit: true}
systemd: {units: [{name: dev-vdb.swap, enabled: false}]}
",
    );

    assert_eq!(
        text_at(&rendering, "/etc/systemd/system/var-my\\x2ddata.mount"),
        "# Generated by Butane\n[Unit]\nRequires=systemd-fsck@dev-mapper-data.service\n\
         After=systemd-fsck@dev-mapper-data.service\n\n[Mount]\nWhere=/var/my-data\n\
         What=/dev/mapper/data\nType=xfs\nOptions=ro,_netdev\n\n\
         [Install]\nRequiredBy=remote-fs.target"
    );
    assert_eq!(
        text_at(&rendering, "/etc/systemd/system/dev-vdb.swap"),
        "# Generated by Butane\n[Swap]\nWhat=/dev/vdb\n\n[Install]\nRequiredBy=swap.target"
    );
    assert_eq!(
        json!(rendering.rendered.enabled),
        json!({"dev-vdb.swap": false, "var-my\\x2ddata.mount": true})
    );
}

#[test]
fn a_volume_needs_no_network_in_a_version_that_ignores_it() {
    let body = "\
storage:
  luks: [{name: a, clevis: {tang: [{url: 'https://tang.example.com'}]}}]
  filesystems: [{device: /dev/mapper/a, path: /var, format: xfs, with_mount_unit: true}]
";

    let rendering = with_header("1.1.0", body, rendering);

    assert!(text_at(&rendering, "/etc/systemd/system/var.mount").ends_with("=local-fs.target"));
}

#[test]
fn what_is_not_applied_is_named_as_butane_spells_it() {
    let body = "\
kernel_arguments: {should_exist: [quiet]}
passwd:
  users:
  - name: core
    home_dir: /home/c
    sshAuthorizedKeys: [a]
systemd: {units: [{name: a.service, contents_local: motd}]}
boot_device: {luks: {tpm2: true}}
grub: {users: [{name: root}]}
openshift: {fips: true}
";

    assert_start_with(
        &with_header("1.4.0", body, rendering).warnings,
        &[
            "a.bu:7: passwd.users[0] (core): home_dir: not applied",
            "a.bu:3: kernel_arguments: only a first boot acts on this",
            "a.bu:12: openshift: only the variant openshift has this",
            "a.bu:8: passwd.users[0] (core): sshAuthorizedKeys: unknown field",
            "a.bu:9: systemd.units[0] (a.service): contents_local: this version has no such \
             field, so it is ignored; use fcos 1.5.0",
            "a.bu:10: boot_device: an image cannot carry this",
            "a.bu:11: grub: an image cannot carry this",
        ],
    );
}

#[test]
fn each_error_has_its_line_and_butanes_field() {
    let body = "\
passwd:
  users:
  - {name: core, ssh_authorized_keys_local: [id_ed25519], password_hash: 'a:b'}
systemd:
  units:
  - {name: a.service, contents: a, contents_local: motd}
storage:
  files:
  - {path: /etc/a, contents: {inline: a, local: motd}}
  - {path: /etc/b, contents: {local: absent}}
  - {path: /run, contents: {inline: a}, mode: 644}
  - {path: [etc]}
  trees:
  - {local: tree, file_mode: 755}
  filesystems:
  - {device: /dev/vdb, format: xfs, with_mount_unit: true}
";

    assert_start_with(
        &with_header("1.7.0", body, errors),
        &[
            "a.bu:5: passwd.users[0] (core): ssh_authorized_keys_local: id_ed25519 is a private",
            "a.bu:8: systemd.units[0] (a.service): contents_local: contents is given too",
            "a.bu:11: storage.files[0] (/etc/a): contents: give only one of inline, local and",
            "a.bu:12: storage.files[1] (/etc/b): contents.local: there is no absent",
            "a.bu:16: storage.trees[0].file_mode: 755 is read as a decimal number",
            "a.bu:16: storage.trees[0].local: the tree has /run, which is declared elsewhere",
            "a.bu:18: storage.filesystems[0].path: it is missing",
            "a.bu:13: storage.files[2] (/run): mode: 644 is read as a decimal number",
            "a.bu:14: storage.files[3].path: it is a list",
            "a.bu:5: passwd.users[0] (core): password_hash: it holds a colon",
        ],
    );
}
