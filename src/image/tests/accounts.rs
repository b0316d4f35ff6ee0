//! Owners by name, and SSH keys.

use serde_json::json;

use super::{base_with, made, made_on};
use crate::config::Input;
use crate::config::tests::{file, files, ignition, render};
use crate::image::sshd::{DROP_IN, KEYS_FILE};

const SSHD_CONFIG: &str = "/etc/ssh/sshd_config";
const INCLUDE: &str = "Include /etc/ssh/sshd_config.d/*.conf\n";

fn keys_of(user: &str, keys: &[&str]) -> Input {
    let user = json!({"name": user, "sshAuthorizedKeys": keys});

    ignition("keys", json!({"passwd": {"users": [user]}}))
}

#[test]
fn keys_are_sorted_into_the_users_real_home() {
    let made = made(&[keys_of("core", &["k2", "k1\n"])]).unwrap();

    let path = "/var/home/core/.ssh/authorized_keys.d/ignition";
    assert_eq!(made.layer.content(path).unwrap(), "k1\nk2\n");
}

#[test]
fn an_empty_list_of_keys_says_what_it_leaves() {
    let warnings = |configs: &[Input]| render(configs).unwrap().warnings;
    let mut more = keys_of("core", &["k"]);
    more.name = "more".into();

    assert!(warnings(&[keys_of("core", &[])])[0].contains("to revoke those"));
    assert!(warnings(&[keys_of("core", &[]), more]).is_empty());
}

#[test]
fn sshd_is_pointed_at_the_keys_where_it_would_not_look() {
    let fedora = format!("{INCLUDE}AuthorizedKeysFile\t.ssh/authorized_keys\n");

    for (config, kept_files) in [
        (fedora.as_str(), ".ssh/authorized_keys"),
        (INCLUDE, ".ssh/authorized_keys .ssh/authorized_keys2"),
    ] {
        let base = base_with(&[(SSHD_CONFIG, config)]);

        let made = made_on(&base, &[keys_of("core", &["k"])]).unwrap();

        let expected = format!("AuthorizedKeysFile {kept_files} {KEYS_FILE}\n");
        assert_eq!(made.layer.content(DROP_IN).unwrap(), &expected);
        assert!(made.warnings.is_empty(), "{config}");
    }
}

#[test]
fn sshd_gets_no_drop_in_that_it_does_not_need_or_would_not_obey() {
    let key_dir = ("/usr/libexec/ssh-key-dir", "");
    let sites_own = (
        "/etc/ssh/sshd_config.d/10-a.conf",
        "AuthorizedKeysFile /etc/keys/%u",
    );

    for (entries, warnings) in [
        (vec![(SSHD_CONFIG, INCLUDE), key_dir], 0),
        (vec![(SSHD_CONFIG, INCLUDE), sites_own], 1),
        (vec![(SSHD_CONFIG, "PermitRootLogin no")], 1),
    ] {
        let made = made_on(&base_with(&entries), &[keys_of("core", &["k"])]).unwrap();

        assert_eq!(made.layer.content(DROP_IN), None, "{entries:?}");
        assert_eq!(made.warnings.len(), warnings, "{entries:?}");
    }
}

#[test]
fn a_user_with_a_fixed_id_in_sysusers_can_own_files_and_have_keys() {
    let base = base_with(&[("/usr/lib/sysusers.d/a.conf", "# a\ng ops 880\nu loose -\n")]);
    let account = "u deploy 881:ops \"Deploy user\" /home/deploy /bin/sh\n";
    let mut owned = file("/etc/a", "");
    owned["user"] = json!({"name": "deploy"});
    let config = files("a", json!([owned, file("/etc/sysusers.d/b.conf", account)]));

    let made = made_on(&base, &[config, keys_of("deploy", &["k"])]).unwrap();

    let entries = &made.layer.record.entries;
    let keys = &entries["/var/home/deploy/.ssh/authorized_keys.d/ignition"];
    assert_eq!(keys.owner(), (881, 880));
    assert_eq!(entries["/etc/a"].uid, 881);

    let without_fixed_id = made_on(&base, &[keys_of("loose", &["k"])]).unwrap();
    assert!(without_fixed_id.warnings[0].contains("fixed ID"));
}
