//! Translates a Butane config into the spec of a MachineConfig, as Butane itself would.
//!
//! Only what is Butane's own is checked here. `decode` checks the result like any other config, so
//! a value of the wrong type is handed on for it to find. Each list keeps its order, and what is
//! generated comes last, so that `decode` finds the line of an entry by its index.

mod dialect;
mod disks;
mod resource;
mod storage;
mod trees;

use std::collections::BTreeMap;

use anyhow::Context;
use serde_json::{Map, Value, json};

use self::dialect::{Dialect, Release};
use super::documents::encoding;
use super::fields::Fields;
use super::findings::{Findings, Place};
use super::local::LocalFiles;
use crate::api::clip;

/// Butane's names for what it can say of an account, besides its name, keys and password.
const ACCOUNT_FIELDS: [&str; 11] = [
    "uid",
    "gecos",
    "home_dir",
    "no_create_home",
    "primary_group",
    "groups",
    "no_user_group",
    "no_log_init",
    "shell",
    "should_exist",
    "system",
];

/// The parts of a MachineConfig. Only the variant `openshift` can give a name and labels.
#[derive(Default)]
pub struct Translation {
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub spec: Value,
}

struct Translator<'a> {
    dialect: Dialect,
    local: &'a mut dyn LocalFiles,
}

/// What is wrong goes into `findings`, and is left out of the result.
pub fn translate(object: &Value, local: &mut dyn LocalFiles, findings: &Findings) -> Translation {
    let mut top = Fields::new(Place::default(), Some(object), findings);
    let Some(dialect) = Dialect::read(&mut top) else {
        return Translation::default();
    };

    top.read(|top| {
        let mut translation = Translation::default();
        if dialect.is_openshift {
            top.object("metadata", |metadata| translation.add_metadata(metadata));
            translation.spec = top.object("openshift", machine);
        } else {
            let problem = "only the variant openshift has this, so it is ignored";
            top.warn_if_given(&["metadata", "openshift"], problem);
        }

        translation.spec["config"] = Translator { dialect, local }.config(top);
        drop_empty_fields(&mut translation.spec);
        translation
    })
}

impl Translation {
    fn add_metadata(&mut self, metadata: &mut Fields<'_>) {
        self.name = metadata.non_empty("name").map(str::to_owned);

        for (key, value) in metadata.object("labels", Fields::text_entries) {
            self.labels.insert(key.to_owned(), value.to_owned());
        }
    }
}

/// Reads the section `openshift`.
fn machine(section: &mut Fields<'_>) -> Value {
    json!({
        "kernelArguments": section.texts("kernel_arguments"),
        "extensions": section.texts("extensions"),
        "kernelType": section.text("kernel_type"),
        "fips": section.flag("fips"),
    })
}

impl Translator<'_> {
    /// The Ignition config.
    fn config(&mut self, top: &mut Fields<'_>) -> Value {
        let mut config = copied(top, &["kernel_arguments"]);
        config["ignition"] = top.object("ignition", |section| self.header(section));
        config["passwd"] = top.object("passwd", |section| self.passwd(section));

        let mut units = top.object("systemd", |section| {
            section.list("units", |unit| Some(self.unit(unit)))
        });
        config["storage"] = top.object("storage", |section| self.storage(section, &mut units));
        config["systemd"] = json!({"units": units});

        disks::leave_out_boot_sections(top, &mut config["storage"]);
        config
    }

    /// Reads the section `ignition`.
    fn header(&mut self, section: &mut Fields<'_>) -> Value {
        let mut header = copied(section, &["proxy", "timeouts"]);
        header["version"] = json!(self.dialect.ignition_version());

        header["config"] = section.object("config", |config| {
            json!({
                "merge": self.resources(config, "merge"),
                "replace": config.object("replace", |resource| self.resource(resource)),
            })
        });
        header["security"]["tls"]["certificateAuthorities"] = section
            .object("security", |security| {
                security.object("tls", |tls| self.resources(tls, "certificate_authorities"))
            });

        header
    }

    fn passwd(&mut self, section: &mut Fields<'_>) -> Value {
        let mut passwd = copied(section, &["groups"]);
        passwd["users"] = json!(section.list("users", |user| Some(self.user(user))));

        passwd
    }

    fn user(&mut self, fields: &mut Fields<'_>) -> Value {
        let name = entry_name(fields, "name");

        let mut user = copied(fields, &ACCOUNT_FIELDS);
        user["name"] = name;
        user["passwordHash"] = json!(fields.text("password_hash"));
        user["sshAuthorizedKeys"] = json!(self.ssh_keys(fields));

        user
    }

    fn ssh_keys(&mut self, user: &mut Fields<'_>) -> Vec<String> {
        const LOCAL: &str = "ssh_authorized_keys_local";

        let given = user.texts("ssh_authorized_keys");
        let mut keys: Vec<String> = given.into_iter().map(str::to_owned).collect();
        if !self.dialect.allows(user, LOCAL, Release::FCOS_1_5) {
            return keys;
        }

        for path in user.texts(LOCAL) {
            let bytes = self.local.read(path);
            let text = bytes.and_then(|bytes| encoding::decode(&bytes).context(path.to_owned()));
            let text = user.check(LOCAL, text).unwrap_or_default();

            // The commonest slip, and it would publish the key in the image.
            if text.contains("PRIVATE KEY") {
                user.refuse(
                    LOCAL,
                    format!("{path} is a private key; name the public one"),
                );
                continue;
            }

            let lines = text.lines().filter(|line| !line.is_empty());
            keys.extend(lines.map(str::to_owned));
        }

        keys
    }

    fn unit(&mut self, fields: &mut Fields<'_>) -> Value {
        let mut unit = self.unit_file(fields);
        unit["enabled"] = json!(fields.flag("enabled"));
        unit["mask"] = json!(fields.flag("mask"));
        unit["dropins"] = json!(fields.list("dropins", |dropin| Some(self.unit_file(dropin))));

        unit
    }

    /// The name and contents of a unit or a drop-in.
    fn unit_file(&mut self, fields: &mut Fields<'_>) -> Value {
        const LOCAL: &str = "contents_local";

        let name = entry_name(fields, "name");
        let mut contents = fields.text("contents").map(str::to_owned);

        if self.dialect.allows(fields, LOCAL, Release::FCOS_1_5)
            && let Some(path) = fields.non_empty(LOCAL)
        {
            if contents.is_some() {
                fields.refuse(LOCAL, "contents is given too; keep one");
            }

            let text = self.local.read(path).and_then(|bytes| {
                let text = String::from_utf8(bytes).ok();
                text.with_context(|| format!("{path} is not UTF-8; save it so"))
            });
            contents = fields.check(LOCAL, text);
        }

        json!({"name": name, "contents": contents})
    }
}

/// The name or path of an entry, which messages then show. `decode` checks it.
fn entry_name(entry: &mut Fields<'_>, field: &'static str) -> Value {
    match entry.value(field) {
        Some(wrong @ (Value::Array(_) | Value::Object(_))) => wrong.clone(),
        _ => {
            let name = entry.text(field);
            if let Some(name) = name {
                entry.set_name(&clip(name, 200));
            }
            json!(name)
        }
    }
}

/// These fields as they are, but for Ignition's spelling of every key.
fn copied(fields: &mut Fields<'_>, names: &[&'static str]) -> Value {
    let mut copy = json!({});
    for name in names {
        if let Some(value) = fields.value(name) {
            copy[ignition_name(name)] = with_ignition_names(value);
        }
    }

    copy
}

fn with_ignition_names(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(with_ignition_names).collect(),
        Value::Object(fields) => {
            let mut renamed = Map::new();
            for (name, value) in fields {
                renamed.insert(ignition_name(name), with_ignition_names(value));
            }
            Value::Object(renamed)
        }
        scalar => scalar.clone(),
    }
}

/// `wipe_table` is `wipeTable`, and `size_mib` is `sizeMiB`.
fn ignition_name(butane_name: &str) -> String {
    let mut words = butane_name.split('_');
    let mut name = words.next().unwrap_or_default().to_owned();

    for word in words {
        let mut letters = word.chars();
        name.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        name.extend(letters);
    }

    name.replace("Mib", "MiB")
}

/// Takes out nulls, and the mappings and lists that then hold nothing. A list keeps its items.
fn drop_empty_fields(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_empty_fields),
        Value::Object(fields) => fields.retain(|_, value| {
            drop_empty_fields(value);

            match value {
                Value::Null => false,
                Value::Array(items) => !items.is_empty(),
                Value::Object(fields) => !fields.is_empty(),
                _ => true,
            }
        }),
        _ => {}
    }
}
