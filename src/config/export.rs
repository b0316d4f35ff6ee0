//! A rendered config as the spec of a MachineConfig, for people and tools that read those.

use serde_json::{Value, json};

use super::data_url;
use super::rendered::{Kind, Owner, Rendered};

impl Rendered {
    /// Secret files have no contents here, and users no password.
    pub fn to_spec(&self) -> Value {
        let (mut files, mut directories, mut links) = (Vec::new(), Vec::new(), Vec::new());
        for (path, entry) in &self.entries {
            let (list, mut node) = match &entry.kind {
                Kind::File(bytes) => (
                    &mut files,
                    json!({"overwrite": true, "contents": {"source": data_url::encode(bytes)}}),
                ),
                Kind::Appended(bytes) => (
                    &mut files,
                    json!({"append": [{"source": data_url::encode(bytes)}]}),
                ),
                Kind::Secret(_) => (&mut files, json!({})),
                Kind::Directory => (&mut directories, json!({})),
                Kind::Link(target) => (&mut links, json!({"target": target})),
                Kind::HardLink(target) => (&mut links, json!({"target": target, "hard": true})),
                Kind::Absent | Kind::Unmasked => continue,
            };
            node["path"] = json!(path);
            if let Some(mode) = entry.mode {
                node["mode"] = json!(mode);
            }
            for (field, owner) in [("user", &entry.user), ("group", &entry.group)] {
                match owner {
                    Some(Owner::Id(id)) => node[field] = json!({"id": id}),
                    Some(Owner::Name(name)) => node[field] = json!({"name": name}),
                    None => {}
                }
            }
            list.push(node);
        }
        let units = self
            .enabled
            .iter()
            .map(|(name, enabled)| json!({"name": name, "enabled": enabled}));
        let users = self
            .users
            .iter()
            .map(|(name, user)| json!({"name": name, "sshAuthorizedKeys": user.ssh_keys}));
        json!({
            "config": {
                "ignition": {"version": "3.5.0"},
                "storage": {"files": files, "directories": directories, "links": links},
                "systemd": {"units": units.collect::<Vec<_>>()},
                "passwd": {"users": users.collect::<Vec<_>>()},
            },
            "kernelArguments": self.kernel_arguments,
            "extensions": self.extensions,
            "kernelType": self.kernel_type.as_deref().unwrap_or("default"),
            "fips": self.fips,
            "osImageURL": self.os_image_url.as_deref().unwrap_or_default(),
        })
    }
}
