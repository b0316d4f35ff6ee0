//! Writes a rendered config back as the spec of a MachineConfig, for people and tools that read
//! those. It is the reverse of `decode` and `merge`.

use serde_json::{Value, json};

use super::data_url;
use super::rendered::{Entry, Kind, Owner, Rendered};

impl Rendered {
    /// Secret files have no contents here, and users no password.
    pub fn to_spec(&self) -> Value {
        let units: Vec<Value> = self
            .enabled
            .iter()
            .map(|(name, enabled)| json!({"name": name, "enabled": enabled}))
            .collect();
        let users: Vec<Value> = self
            .users
            .iter()
            .map(|(name, user)| json!({"name": name, "sshAuthorizedKeys": user.ssh_keys}))
            .collect();

        json!({
            "config": {
                "ignition": {"version": "3.5.0"},
                "storage": self.storage(),
                "systemd": {"units": units},
                "passwd": {"users": users},
            },
            "kernelArguments": self.kernel_arguments,
            "extensions": self.extensions,
            "kernelType": self.kernel_type.as_deref().unwrap_or("default"),
            "fips": self.fips,
            "osImageURL": self.os_image_url.as_deref().unwrap_or_default(),
        })
    }

    fn storage(&self) -> Value {
        let mut files = Vec::new();
        let mut directories = Vec::new();
        let mut links = Vec::new();

        for (path, entry) in &self.entries {
            let list = match entry.kind {
                Kind::File(_) | Kind::Appended(_) | Kind::Secret(_) => &mut files,
                Kind::Directory => &mut directories,
                Kind::Link(_) | Kind::HardLink(_) => &mut links,
                Kind::Absent | Kind::Unmasked => continue,
            };
            list.push(node(path, entry));
        }

        json!({"files": files, "directories": directories, "links": links})
    }
}

/// An item of Ignition's `files`, `directories` or `links`.
fn node(path: &str, entry: &Entry) -> Value {
    let mut node = match &entry.kind {
        Kind::File(bytes) => json!({
            "overwrite": true,
            "contents": {"source": data_url::encode(bytes)},
        }),
        Kind::Appended(bytes) => json!({"append": [{"source": data_url::encode(bytes)}]}),
        Kind::Link(target) => json!({"target": target}),
        Kind::HardLink(target) => json!({"target": target, "hard": true}),
        Kind::Secret(_) | Kind::Directory | Kind::Absent | Kind::Unmasked => json!({}),
    };

    node["path"] = json!(path);
    if let Some(mode) = entry.mode {
        node["mode"] = json!(mode);
    }
    if let Some(user) = &entry.user {
        node["user"] = owner(user);
    }
    if let Some(group) = &entry.group {
        node["group"] = owner(group);
    }

    node
}

fn owner(owner: &Owner) -> Value {
    match owner {
        Owner::Id(id) => json!({"id": id}),
        Owner::Name(name) => json!({"name": name}),
    }
}
